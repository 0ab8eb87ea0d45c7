"""An Inspect AI task that needs a sandbox, and no real model.

inspect eval examples/inspect_task.py --sandbox pinfold --model mockllm/model
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def run_input():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["python3", "-c", state.input_text])).stdout
        return state

    return solve


@task
def arithmetic():
    return Task([Sample("print(6 * 7)", target="42")], solver=run_input(), scorer=includes())
