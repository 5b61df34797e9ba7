"""What each event does: decide, commit, apply, reply. `tests/test_layout.py` lists the public modules."""
