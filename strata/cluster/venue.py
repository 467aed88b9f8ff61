"""Where the stages run: on a private Ray, or on a cluster."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console

from stages.errors import DeviceError
from strata.cluster import devices
from strata.cluster.helper_plan import FLAG, seat_helper
from strata.cluster.joined_ray import joined_ray
from strata.cluster.local_ray import local_ray
from strata.cluster.nodes import Ray
from strata.cluster.threads import starting_threads
from strata.settings import Config
from strata.settings.report import print_line


def cluster_address(config: Config) -> str | None:
    """Return None for a private Ray. A Ray job belongs on the cluster that runs it."""
    asked = config.settings.ray_address
    if asked is None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        return os.environ.get("RAY_ADDRESS", "auto")
    return None if asked == "local" else asked


@contextmanager
def open_venue(config: Config, console: Console) -> Iterator[tuple[Ray, Config]]:
    """Give a running Ray, and the config with its devices and nodes settled."""
    if address := cluster_address(config):
        config = config.settle("ray-address", address, "the cluster that runs this job")
        config = config.drop(FLAG, 0, "not possible on a Ray cluster")
        with joined_ray(address, partial(print_line, console)) as cluster:
            yield cluster, cluster.lay_out(config)
        return
    if (nodes := config.settings.nodes) not in ("auto", 1):
        raise DeviceError(
            f"--nodes {nodes} needs a Ray cluster: use `strata submit`, or give --ray-address"
        )
    if config.settings.expert_cache_device1:
        config = seat_helper(config, devices.count_cards())
    if helper := config.settings.helper_device:
        devices.require_cards([helper], "helper-device")
    if (names := config.settings.devices) == "auto":
        assert config.spec
        names = devices.default_devices()[: config.spec.layers]
    # What is wrong with these is known without Ray, which takes seconds to start.
    config = config.settle("nodes", 1).settle("devices", names)
    config, _ = starting_threads(config, [0] * len(names), [devices.survey_cores()[1]])
    gpus = devices.require_cards(names)
    with local_ray(stages=len(names), gpus=gpus) as ray:
        yield ray, config
