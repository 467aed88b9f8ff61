"""`strata` on two pretended cards: the CPU with the portable kernels."""

from msgspec.structs import replace

from stages.actor import StageActor


class PortableStage(StageActor):
    def _load(self, *order):
        from stages import runner
        from stages.kernels.reference import Kernels

        runner.choose_kernels = lambda device, *_, **__: (Kernels(device, exact=False), None)
        super()._load(*order)


def main():
    from strata import cli
    from strata.cluster import crew, devices

    place = devices.place_stages
    devices.place_stages = lambda *given: [replace(own, device="cpu") for own in place(*given)]
    devices.count_cards, crew.StageActor = lambda: 2, PortableStage
    cli.main()
