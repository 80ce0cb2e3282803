class States:
    """A state store that checks that each restored snapshot is the one last saved in its pages."""

    def __init__(self, snapshot_pages=0):
        self.snapshot_pages = snapshot_pages
        self.saved = set()

    def save_state(self, lease, pages):
        self.saved = {old for old in self.saved if not set(old) & set(pages)} | {tuple(pages)}

    def restore_state(self, lease, pages):
        assert tuple(pages) in self.saved
