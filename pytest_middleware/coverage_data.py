"""Makes pytest-cov write one report, from the data of all ranks and of all launched jobs."""

from typing import Any

import pytest


def keep_earlier_data(config: pytest.Config) -> None:
    """Call before pytest-cov starts in a launched job, or it erases what other jobs have measured."""
    config.known_args_namespace.cov_append = True


def is_measured(config: pytest.Config) -> bool:
    return getattr(_plugin(config), "cov_controller", None) is not None


def save_without_report(config: pytest.Config) -> None:
    """Leave this process's data in a file of its own, which the one that reports will find and combine."""
    plugin = _plugin(config)
    plugin.cov_controller.pause()
    plugin.cov_controller.cov.save()
    plugin.cov_controller = None
    plugin.options.cov_report, plugin.options.cov_fail_under = {}, None


def combine_leftovers(config: pytest.Config) -> None:
    """pytest-cov combines nothing after `-x` or Ctrl-C, and the next run would count the jobs' files."""
    if is_measured(config) and getattr(_plugin(config).cov_controller, "started", False):
        _plugin(config).cov_controller.finish()


def _plugin(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("_cov")
