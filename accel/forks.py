"""Remembers, in a forked child, which world was its parent's.

`import accel` loads this, because the child may be the first to use a collective.
"""

import os
import sys

inherited_world: object = None


def _note_world() -> None:
    global inherited_world
    members = getattr(sys.modules.get("torch.distributed"), "GroupMember", None)
    inherited_world = members and members.WORLD


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_world)
