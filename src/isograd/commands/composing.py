"""The edge where Hydra composes a config, once. Below it, code sees frozen dataclasses."""

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import hydra
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from isograd.commands.hydra_errors import HYDRA_ERRORS, explain_hydra_error
from isograd.config.building import build_config, schema_node
from isograd.config.origins import with_origin
from isograd.config.schema import Config
from isograd.errors import ConfigError, IsogradError, describe

_FOLDER_OPTIONS = ("--config-dir", "-cd", "--config-path", "-cp")
_VALUE_OPTIONS = (*_FOLDER_OPTIONS, "--config-name", "-cn", "--cfg", "-c", "--package", "-p", "--info", "-i")
# The run folder is ours alone. Given here and not in conf/, these also hold when a stored config is rerun.
_HYDRA_OUTPUT = ("hydra.run.dir=.", "hydra.sweep.dir=${run_dir}", "hydra.output_subdir=null", "hydra/job_logging=none")


def conf_folder() -> Path:
    """Inside the package when installed from a wheel, and at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


def compose_and_call(command: Callable[[Config], None], arguments: Sequence[str]) -> None:
    """Call `command` once, or once per run of a sweep. Hydra's own options, such as --help, work too."""
    overrides, options, user_folders = _sort_arguments(arguments)
    folders = [*user_folders, conf_folder()]
    ConfigStore.instance().store("schema", schema_node())

    failures: list[Exception] = []

    @hydra.main(config_path=str(conf_folder()), config_name="config", version_base="1.3")
    def call(composed: DictConfig) -> None:
        # Failures are kept from Hydra, which would add to their message and show only a sweep's first.
        run = HydraConfig.get()
        try:
            command(_config_of(composed, run))
        except ConfigError as error:
            failures.append(with_origin(error, overrides, folders, _files_in_use(run)))
        except Exception as error:
            failures.append(error)
        else:
            return
        if run.mode == RunMode.MULTIRUN:
            print(f"Run {run.job.num}: {describe(failures[-1])}", file=sys.stderr, flush=True)
            failures[-1] = IsogradError(f"{len(failures)} run(s) of the sweep failed; see above.")

    sys.argv[1:] = [*_HYDRA_OUTPUT, *overrides, *options]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors for us to word, instead of printing them
    try:
        call()
    except HYDRA_ERRORS as error:
        raise explain_hydra_error(error, overrides, folders) from error
    if failures:
        raise failures[-1]


def _config_of(composed: DictConfig, run: HydraConf) -> Config:
    config = build_config(composed)
    if run.mode != RunMode.MULTIRUN:
        return config
    if "RANK" in os.environ:
        raise IsogradError("A sweep cannot run under torchrun. Use -m with cluster.nproc=N.")
    return dataclasses.replace(config, run_dir=run.runtime.output_dir)


def _files_in_use(run: HydraConf) -> list[str]:
    """The strongest first: an experiment is applied after the groups."""
    chosen = sorted(run.runtime.choices.items(), key=lambda choice: choice[0] != "experiment")
    return [*(f"{group}/{option}" for group, option in chosen), run.job.config_name or ""]


def _sort_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str], list[Path]]:
    """Overrides, options and the folders among the options. Hydra refuses overrides on both sides of an option."""
    overrides, options, folders = [], [], []
    words = iter(arguments)
    for word in words:
        name, has_value, value = word.partition("=")
        if not word.startswith("-"):
            overrides.append(word)
        elif name in _VALUE_OPTIONS and (value := value if has_value else next(words, "")):
            if name in _FOLDER_OPTIONS:  # Hydra would look for a relative --config-path inside this package
                folders.append(Path(value).expanduser().absolute())
                value = str(folders[-1])
            options += [name, value]
        else:
            options.append(word)
    return overrides, options, folders
