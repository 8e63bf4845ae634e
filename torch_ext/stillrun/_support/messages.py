"""Puts the errors of PyTorch in words that a user can act on."""


def root_of(error: BaseException) -> BaseException:
    return root_of(error.__cause__) if error.__cause__ else error


def cause_of(error: BaseException) -> str:
    """In one line. TorchScript puts a traceback before the cause."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        return text.rpartition("\n")[2]
    return f"{type(error).__name__}: {' '.join(text.removeprefix('stillrun: ').split())[:400]}"
