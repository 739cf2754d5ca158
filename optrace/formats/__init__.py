"""Every kind of file that holds cases, read into the one `Case`."""
