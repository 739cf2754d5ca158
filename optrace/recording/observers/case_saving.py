"""Writing a case that was made in memory into the folder of a running capture, within its limit on disk space.

A case's text is a head, which has the inputs, and a tail, which has the outcome. Its value files have the raw bytes of
its large tensors.
"""

from optrace.store.budget import whole_blocks
from optrace.store.case import Case
from optrace.store.case_file import case_id, head_digest, render_head, render_tail
from optrace.store.folder import CaseFolder
from optrace.store.versions import declare_version, version_needed_by


def save_case(folder: CaseFolder, case: Case) -> str | None:
    """Write the case and its value files. Return the id that it gets, or None if the limit has no room for it.

    The case's values must not change meanwhile, so they must be copies of the program's.
    """
    record, value_files = case.encode_values("auto")  # hex for small tensors, and value files for large ones
    head, tail = render_head(record), render_tail(record.outcome)
    saved_id = case_id(record.op, head_digest(head), tail)
    is_on_disk = folder.has_case(record.op, saved_id)
    text_bytes = 0 if is_on_disk else whole_blocks(len(head) + len(tail))
    if folder.store_values(record.op, value_files, text_bytes) is None:
        return None
    # The head declares the oldest format version that can hold the case.
    head = declare_version(head, version_needed_by(head + tail))
    return saved_id if is_on_disk or folder.write_case(record.op, saved_id, head, tail) else None
