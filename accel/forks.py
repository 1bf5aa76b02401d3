"""Records, in a forked child, the default process group that it inherited from its parent.

The child must not communicate on the parent's groups. `import accel` installs the fork hook,
because the collectives may not be imported until after the fork.
"""

import os
import sys

#: The value of `dist.group.WORLD` at the fork. None if there was none, or there was no fork.
inherited_world: object = None


def _note_world() -> None:
    global inherited_world
    members = getattr(sys.modules.get("torch.distributed"), "GroupMember", None)
    inherited_world = members and members.WORLD


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_world)
