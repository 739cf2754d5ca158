"""Recognising PyTorch's own ops by name."""

from support import python, write


def test_names_are_recognised_without_importing_pytorch():
    program = """
        import sys
        from optrace_adapters.torch import builtins

        assert builtins.owns("aten.add.Tensor") and not builtins.owns("aten.add")
        assert builtins.is_collective("c10d.allreduce_.default") and not builtins.is_collective("aten.add.Tensor")
        assert "torch" not in sys.modules
    """
    python(write("program.py", program))
