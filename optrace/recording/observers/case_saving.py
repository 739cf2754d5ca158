"""Writing a complete case from memory into a recording's folder, within the recording's limit on disk space.

A case's text has two parts: the head, which has the call's inputs, and the tail, which has its outputs or its error.
The raw bytes of large tensors go to separate *value files*.
"""

from optrace.store.budget import whole_blocks
from optrace.store.case import Case
from optrace.store.case_file import case_id, head_digest, render_head, render_tail
from optrace.store.folder import CaseFolder
from optrace.store.versions import declare_version, version_needed_by


def save_case(folder: CaseFolder, case: Case) -> str | None:
    """Write the case and its value files. Return the id that it gets, or None if it would pass the disk limit.

    The case's values must not change while they are written. So they must be copies, and not the program's own tensors.
    """
    record, value_files = case.encode_values("auto")  # hex for small tensors, and value files for large ones
    head, tail = render_head(record), render_tail(record.outcome)
    saved_id = case_id(record.op, head_digest(head), tail)
    is_on_disk = folder.has_case(record.op, saved_id)
    text_bytes = 0 if is_on_disk else whole_blocks(len(head) + len(tail))  # rounded up to disk blocks
    if folder.store_values(record.op, value_files, text_bytes) is None:  # There is no room for the files and the text.
        return None
    # The head declares the oldest format version that can hold the case.
    head = declare_version(head, version_needed_by(head + tail))
    return saved_id if is_on_disk or folder.write_case(record.op, saved_id, head, tail) else None
