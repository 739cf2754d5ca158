from triton_support import mock_driver, mock_library_folder, triton_backend, triton_compiler  # noqa: F401
