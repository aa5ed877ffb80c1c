"""Upgrade the descriptions of measures that exported programs hold."""


def upgrade_parameter_values(measure_name: str, values: list[float]) -> list[float]:
    """Upgrade a built-in measure's values from version 1, after which `kld` gained `use_sqrt`."""
    return [*values[:3], 0.0, *values[3:]] if measure_name == "kld" else values
