import numpy as np
import pytest

from gradient_support import gate, gate_gradients, gate_inputs, gate_kernel, torch
from optrace.replay.binding.lookup import OneFunctionForAllOps
from optrace.replay.calling.prepared_call import PreparedCall
from optrace.replay.executor import Executor
from optrace.replay.gradients.single_call import single_call, single_call_case
from optrace.replay.options import ReplayOptions
from support import record


@pytest.mark.parametrize("requires_grad", [True, False])
def test_each_call_gives_the_same_gradients(requires_grad):
    inputs = gate_inputs(requires_grad=requires_grad)
    trial = Executor(
        ReplayOptions(requires_gradients=True), kernel_finder=OneFunctionForAllOps(gate_kernel())
    ).set_up_trial(record(gate, *inputs))
    request = trial.find_gradients_of_kernel()
    case = single_call_case(trial.case, request)
    prepared_call = PreparedCall(case, single_call(trial.kernel, trial.case, request, None), None, trial.stage_monitor)
    with torch.no_grad():
        of_x, of_weight = gate_gradients(prepared_call.live_tensors["the incoming gradient of result"], *inputs)
    for _ in range(3):
        result = prepared_call.call_and_observe().returned_values
        assert np.array_equal(result["result.gradients.x"].array, of_x)
        assert np.array_equal(result["result.gradients.weight"].array, of_weight)
