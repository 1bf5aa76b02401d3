"""The fusions as a pass for Inductor, and as a backend for torch.compile."""

import collections
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from ..base import torch_internals
from . import attention_pass, rewrites, rms_norm_pass

_HOOK = "post_grad_custom_post_pass"
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()


class _Fusions:
    def __init__(
        self,
        *,
        all_reduce_rms_norm: bool = True,
        quantization: bool = True,
        attention_quant: bool = True,
    ) -> None:
        """`quantization` is whether a norm's rewrite takes in the quantisation that follows it."""
        self._switches = {
            "all_reduce_rms_norm": all_reduce_rms_norm,
            "quantization": quantization,
            "attention_quant": attention_quant,
        }
        for name, value in self._switches.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        self._notes = self._first_notes()

    @property
    def matches(self) -> collections.Counter[str]:
        """By fusion, the number of rewrites in all graphs, compiled or loaded from a cache."""
        return collections.Counter(rewrite.fusion for rewrite in self.report())

    def report(self) -> list[rewrites.Rewrite]:
        """Each rewrite, with the sizes at which it has run a fused kernel or has fallen back."""
        return rewrites.read(self._own_notes().elements())

    def _first_notes(self) -> collections.Counter[str]:
        return collections.Counter()

    def _own_notes(self) -> collections.Counter[str]:
        return self._notes


class Pass(_Fusions, torch_internals.graph_pass_type()):  # type: ignore[misc]
    """For Inductor's option `post_grad_custom_post_pass`.

    Inductor copies passes and caches past them, so one counts the whole process's later rewrites.
    """

    def __call__(self, graph: fx.Graph) -> None:
        if not torch_internals.is_compiling_for_inference():
            return
        if self._switches["attention_quant"]:
            attention_pass.rewrite(graph)
        if self._switches["all_reduce_rms_norm"]:
            rms_norm_pass.rewrite(graph, self._switches["quantization"])

    def uuid(self) -> str | None:
        return f"{_SOURCES} {self._switches}"

    def _first_notes(self) -> collections.Counter[str]:
        return rewrites.noted()

    def _own_notes(self) -> collections.Counter[str]:
        return rewrites.noted() - self._notes


class _After(Pass):
    """Keeps the passes that the user has configured."""

    def __init__(self, theirs: Any, switches: Mapping[str, bool]) -> None:
        super().__init__(**switches)
        self._theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs]

    def __call__(self, graph: fx.Graph) -> None:
        for run in self._theirs:
            run(graph)
        super().__call__(graph)

    def uuid(self) -> str | None:
        theirs = [getattr(run, "uuid", lambda: None)() for run in self._theirs]
        return f"{super().uuid()} {theirs}" if all(theirs) else None


class Backend(_Fusions):
    """For `torch.compile(model, backend=...)`: Inductor, with accel's fusions."""

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        settings = torch_internals.inductor_settings(mode, options)
        theirs = settings.get(_HOOK) or torch_internals.inductor_setting(_HOOK)
        settings[_HOOK] = _After(theirs, self._switches) if theirs else Pass(**self._switches)
        before = rewrites.noted()
        compiled = torch_internals.compile_with_inductor(module, inputs, settings)
        self._notes += rewrites.noted() - before
        return compiled
