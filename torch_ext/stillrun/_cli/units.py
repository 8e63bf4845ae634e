"""Times and sizes, to about three digits."""


def digits(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def duration(microseconds: float) -> str:
    if microseconds < 1e3:
        return f"{digits(microseconds)} us"
    return f"{digits(microseconds / 1e3)} ms" if microseconds < 1e6 else f"{digits(microseconds / 1e6)} s"


def unit_for(count: int) -> tuple[int, str]:
    return (1, "bytes") if count < 2**12 else (2**10, "KiB") if count < 2**20 else (2**20, "MiB")


def size(count: int) -> str:
    scale, unit = unit_for(count)
    return f"{count:,} {unit}" if scale == 1 else f"{digits(count / scale)} {unit}"


def threads(count: int) -> str:
    return f"{count} thread{'s' * (count != 1)}"
