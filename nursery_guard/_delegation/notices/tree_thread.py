"""Keeping other threads away from the services of a tree that is open."""

import threading

from nursery_guard import Session, SessionLocal
from nursery_guard._util.threads import check_thread

# A factory runs only in the tree's own thread.
_thread = SessionLocal[int]("the tree's thread", factory=lambda root: threading.get_ident())


def check_tree_thread(session: Session, what: str) -> None:
    """Raise `RuntimeError` in any thread but the tree's. Once it has closed, any thread will do."""
    root = session.root
    if not root.state.ended:
        check_thread(_thread.get(root), what)
