"""A small tokenizer and chat template that need no outside files."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 320  # the last ids are padding
END_OF_TEXT, TURN_START, TURN_END = range(3)
TEMPLATE = """\
{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('System goes first.') }}
{% endif %}
<|im_start|>{{ message.role }}
{{ message.reasoning_content }}{{ message.content }}<|im_end|>
{% endfor %}
<|im_start|>assistant
<think>
{% if not enable_thinking %}

</think>

{% endif %}
"""


def write_text_files(folder):
    """Characters outside ASCII take a token a byte, and a few words take one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["Hello there, 1, 2, 6, 7 user\n\n\nassistant think"], trainer)
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    generation = {"eos_token_id": END_OF_TEXT, "temperature": 0.7, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
