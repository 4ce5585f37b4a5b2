"""The errors that torchfuse raises on purpose."""


class TorchfuseError(RuntimeError):
    """Something the user can put right: an option, a target, an input or a toolchain."""


class CompilerError(TorchfuseError):
    """The C++ or GPU compiler is missing, or rejected a kernel."""


class VerificationError(TorchfuseError):
    """With `verify=True`, a kernel's result differs from eager's."""


class BadIndexError(TorchfuseError, IndexError):
    """An index tensor points outside its source. Eager raises one base class or the other."""
