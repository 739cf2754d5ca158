"""A replayed launch has the recorded options, and does what the kernel's autotuner and heuristics would."""

import json
from pathlib import Path

import optrace
from support import python, rows, statuses
from triton_support import take_launches, write_kernels

AFFINE = """
@optrace.op(args=OUT)
@triton.jit
def affine(x, out, BLOCK: tl.constexpr = 8):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) * 3 + 1)

if __name__ == "__main__":
    x, out = torch.ones(8), torch.empty(8)
    {launches}
"""


def test_the_driver_gets_the_same_code_and_launch_at_replay(mock_driver):
    options = [
        "enable_fp_fusion=True",
        "enable_fp_fusion=False",
        "maxnreg=24, num_warps=2",
        "launch_cooperative_grid=True",
        "launch_pdl=True",
    ]
    launches = "; ".join(f"affine[(1,)](x, out, {option})" for option in options)
    python(write_kernels("kernel.py", AFFINE.format(launches=launches)), GEN_CASE=2)
    recorded = take_launches()
    assert len(set(map(str, recorded))) == len(options)
    assert statuses("--impl", "kernel.py") == ["pass"] * len(options)
    assert set(map(str, take_launches())) == set(map(str, recorded))


def test_options_that_name_files_or_belong_to_another_gpu_are_left_out(mock_driver):
    python(write_kernels("kernel.py", AFFINE.format(launches="affine[(1,)](x, out)")), GEN_CASE=2)
    recorded = take_launches()
    (case,) = optrace.load()
    fields = json.loads(case.path.read_text())
    fields["params"] |= {"waves_per_eu": 2, "ptx_options": "--output-file=written", "ir_override": "missing.ptx"}
    case.path.write_text(json.dumps(fields))
    assert statuses("--impl", "kernel.py") == ["pass"]
    assert take_launches() == recorded
    assert not Path("written").exists()


TUNED = """
def filling_with(value):
    return lambda arguments: arguments["out"].fill_(value)

@optrace.op(args=OUT)
@triton.autotune(
    [
        triton.Config({{"BLOCK": 8}}, num_warps=1, pre_hook=filling_with(5)),
        triton.Config({{"BLOCK": 8}}, num_warps=2, pre_hook={pre_hook}),
    ],
    key=[],
    do_bench=in_order,
)
@triton.jit
def sum_rows(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.atomic_add(out + at, tl.load(x + tl.program_id(0) * BLOCK + at))

def set_blocks(arguments):
    arguments["source"].block_shape = arguments["out"].block_shape = [arguments["ROWS"], 8]

@optrace.op(args=OUT)
@triton.autotune([triton.Config({{"ROWS": 4}}, pre_hook=set_blocks)], key=[])
@triton.jit
def described(source, out, ROWS: tl.constexpr):
    out.store([0, 0], source.load([0, 0]) * 2)

if __name__ == "__main__":
    x, out = torch.randn(4, 8, device=DEVICE), torch.empty(4, 8, device=DEVICE)
    sum_rows[(4,)](x, torch.empty(8, device=DEVICE))
    described[(1,)](TensorDescriptor.from_tensor(x, [1, 4]), TensorDescriptor.from_tensor(out, [1, 4]))
    assert torch.equal(out, x * 2)
"""


def verdicts_by_op(*args, status=0):
    return {row["op"]: row["status"] for row in rows("replay", *args, status=status)}


def test_the_pre_hook_of_the_chosen_config_runs_and_trial_launches_are_not_recorded(triton_backend):
    python(write_kernels("kernel.py", TUNED.format(pre_hook="filling_with(0)")), GEN_CASE=2)
    assert len(rows("log")) == 2
    assert verdicts_by_op("--impl", "kernel.py") == {"sum_rows": "pass", "described": "pass"}
    forgetful = write_kernels("forgetful.py", TUNED.format(pre_hook=None))
    assert verdicts_by_op("--impl", forgetful, status=1) == {"sum_rows": "fail", "described": "pass"}


WITH_HEURISTICS = """
@optrace.op(args=OUT)
@triton.autotune([triton.Config({{{config}}})], key=[])
@triton.heuristics({{"IS_EVEN": lambda args: {is_even}, "BLOCK": lambda args: {block}}})
@triton.jit
def copy(x, out, count, IS_EVEN: tl.constexpr, BLOCK: tl.constexpr, {parameter}):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if IS_EVEN:
        tl.store(out + at, tl.load(x + at))
    else:
        tl.store(out + at, tl.load(x + at, mask=at < count), mask=at < count)

if __name__ == "__main__":
    x = torch.randn(20, device=DEVICE)
    copy[lambda meta: (triton.cdiv(20, meta["BLOCK"]),)](x, torch.empty_like(x), 20)
"""


def with_heuristics(name, config="", parameter="", is_even="args['count'] % 16 == 0", block=16):
    return write_kernels(name, WITH_HEURISTICS.format(config=config, parameter=parameter, is_even=is_even, block=block))


def test_the_implementations_heuristics_are_judged_and_its_new_parameters_are_supplied(triton_backend):
    python(with_heuristics("kernel.py"), GEN_CASE=2)
    retuned = with_heuristics("retuned.py", config="'STAGES': 2", parameter="STAGES: tl.constexpr", block=4)
    assert statuses("--impl", retuned) == ["pass"]
    (row,) = rows("replay", "--impl", with_heuristics("careless.py", is_even=True), status=1)
    assert "after the end of out" in row["reason"]


def test_a_kernel_that_makes_descriptors_gets_an_allocator(triton_compiler):
    source = """
        @optrace.op(args=OUT)
        @triton.jit
        def double(x, out):
            source = tl.make_tensor_descriptor(x, [4, 8], [8, 1], [4, 8])
            tl.make_tensor_descriptor(out, [4, 8], [8, 1], [4, 8]).store([0, 0], source.load([0, 0]) * 2)

        if __name__ == "__main__":
            triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=DEVICE))
            double[(1,)](torch.randn(4, 8, device=DEVICE), torch.empty(4, 8, device=DEVICE))
    """
    python(write_kernels("kernel.py", source), GEN_CASE=2)
    assert statuses("--impl", "kernel.py") == ["pass"]
