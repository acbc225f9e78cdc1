"""Platforms that other packages supply, through the `fleetwing.platforms` entry point."""

from importlib.metadata import entry_points

from fleetwing.core.errors import ConfigError, FleetwingError
from fleetwing.ops.catalog import references
from fleetwing.ops.op import is_built_in
from fleetwing.platforms.platform import Platform

GROUP = "fleetwing.platforms"
REPAIR = "Repair or uninstall its package."
# A plan's format is private to its platform, so replacing a planner means replacing its reader.
PLAN_READERS = (
    ("plan_attention", "attend"),
    ("plan_latent", "attend_latent"),
    ("plan_latent", "pick_keys"),
    ("plan_recurrence", "gated_delta"),
    ("plan_runs", "causal_conv"),
    ("plan_runs", "selective_scan"),
)
# CUDA's `attend_qkv` does the work of these ops itself, and would bypass a subclass's own.
WITHIN_ATTEND_QKV = (
    *("rope_and_store", "prepare_heads", "plan_attention"),
    *("attend", "attend_gated", "attend_or_sink"),
)


def plugin_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def load_plugin(device: str, built_in: list[str]) -> Platform:
    """Import and validate the plugin for `device`. No other is imported, so none can break it."""
    name = device.partition(":")[0]
    entries = list(entry_points(group=GROUP, name=name))
    if not entries:
        *others, last = built_in + plugin_names()
        raise ConfigError(
            f"There is no device {device!r}.", fix=f"Use {', '.join(others)} or {last}."
        )
    if len(values := sorted({entry.value for entry in entries})) > 1:
        raise ConfigError(
            f"Several plugins claim the device {name!r}: {', '.join(values)}.",
            fix="Uninstall all but one.",
        )
    plugin = f"The plugin for {name}, {values[0]},"
    try:
        platform = entries[0].load()(device)
    except FleetwingError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"{plugin} cannot be loaded: {cause}.", fix=REPAIR) from error
    if not isinstance(platform, Platform):
        raise ConfigError(f"{plugin} is not a fleetwing.platforms.Platform.", fix=REPAIR)
    if missing := [a for a in ("name", "device", "tuning", "ops") if not hasattr(platform, a)]:
        raise ConfigError(f"{plugin} does not set {' or '.join(missing)}.", fix=REPAIR)
    if unknown := sorted(platform.ops.keys() - references().keys()):
        raise ConfigError(
            f"{plugin} replaces ops that do not exist: {', '.join(unknown)}.", fix=REPAIR
        )
    for plan, reader in PLAN_READERS:
        if plan in platform.ops and reader not in platform.ops:
            raise ConfigError(
                f"{plugin} replaces {plan} but not {reader}, whose reference would misread it.",
                fix=REPAIR,
            )
    ops = platform.ops
    inherited = {name for name, kernel in ops.items() if is_built_in(kernel)}
    if "attend_qkv" in inherited and not inherited.issuperset(WITHIN_ATTEND_QKV):
        platform.ops = {name: kernel for name, kernel in ops.items() if name != "attend_qkv"}
    return platform
