"""Adds accel to an unedited torch.distributed program. `accel run` puts this folder on PYTHONPATH.

Every Python process under that command runs this file at start-up, whatever its version and its
packages. So the file uses only syntax that Python 2 can parse, and imports nothing that is not
loaded already. accel itself is imported only when the process creates its first group.
"""

import os
import sys

_TARGET = "torch.distributed.distributed_c10d"


class _Finder:
    """An import hook that calls `_prepare` once torch's module has run."""

    def find_spec(self, name, path=None, target=None):
        if name != _TARGET:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_prepare(module):
            del spec.loader.exec_module
            execute(module)
            _prepare(module)

        spec.loader.exec_module = execute_and_prepare
        return spec


def _prepare(module):
    """Arranges for `prepare_for_run` to be called just before torch creates a group."""
    create = [module._new_process_group_helper]
    name_group = getattr(module, "_process_group_name", None)  # old versions of torch lack it
    is_prepared = []

    def prepare():
        is_prepared.append(True)
        if _has_accel():
            from accel.c10d.registration import prepare_for_run

            prepare_for_run()

    def create_with_accel(*arguments, **options):
        if not is_prepared:
            # Preparing may wrap torch's function. Other modules may hold this one by now.
            outer = module._new_process_group_helper
            module._new_process_group_helper = create[0]
            prepare()
            create[0] = module._new_process_group_helper
            module._new_process_group_helper = outer
        return create[0](*arguments, **options)

    def name_with_accel(*arguments, **options):
        # torch_npu replaces the function above with its own. torch names each group first.
        if not is_prepared and module._new_process_group_helper is not create_with_accel:
            prepare()
        return name_group(*arguments, **options)

    create_with_accel.__wrapped__ = create[0]  # torch_npu reads the function's source
    module._new_process_group_helper = create_with_accel
    if name_group:
        module._process_group_name = name_with_accel


def _has_accel():
    """Returns whether `accel` is this package, and not an older release or a user's module."""
    import importlib.util

    spec = importlib.util.find_spec("accel")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(os.path.exists(os.path.join(each, "c10d", "registration.py")) for each in folders)


def _run_the_users_own():
    """Imports the `sitecustomize` that this one hides, if there is one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if sys.version_info >= (3, 10):
    sys.meta_path.insert(0, _Finder())
_run_the_users_own()
