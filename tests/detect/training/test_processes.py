import json
import subprocess
import sys

import pytest
import torch

import fusedet
from fusedet.evaluation import evaluate

# One pair of processes runs the command, and then trains unbroken, stopped by a full disk, and resumed.
SCRIPT = """
import json, os, sys
from unittest import mock
import torch, torch.distributed as dist
import fusedet
from fusedet.commands import app
from fusedet.training import epochs

data, out, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
app(["train", data, "--out", f"{out}/command", *sys.argv[4:]], standalone_mode=False)
print("the command has ended", flush=True)
dist.init_process_group("gloo", f"file://{out}/store", rank=int(os.environ["RANK"]), world_size=2)
with mock.patch.object(epochs, "fit", wraps=epochs.fit) as fit:
    fusedet.train(data, f"{out}/unbroken", **options)
torch.save(fit.call_args.args[0].average.state_dict(), f"{out}/rank-{dist.get_rank()}.pt")
try:
    with mock.patch("os.fsync", side_effect=[None] * 4 + [OSError(28, "full")]):
        fusedet.train(data, f"{out}/broken", **options)
except OSError:
    fusedet.train(data, f"{out}/broken", resume=True, **options)
else:
    sys.exit("every process must hear of the full disk")
dist.destroy_process_group()
"""


def torchrun(*arguments):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def trained(data, tiny, flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("processes")
    (out / "script.py").write_text(SCRIPT)
    return out, torchrun(out / "script.py", data, out, json.dumps(tiny), *flags, "--fusion=cssa", "--accumulate=2")


def test_the_command_trains_on_two_processes_and_scores_each_image_once(data, trained):
    out, output = trained
    assert output.rpartition("the command has ended")[0].count("epoch 3/3") == 1
    result = json.loads((out / "command/run.json").read_text())["result"]
    alone = evaluate(fusedet.load_model(out / "command"), fusedet.open_dataset(data, "val"))
    assert result["step"] == 3 and result["mAP50"] == pytest.approx(alone.map50) and alone.map50 > 0


def test_two_processes_hold_the_same_weights_and_resume_to_the_same_bits(trained):
    out, output = trained
    assert "resuming after step 2" in output
    torch.testing.assert_close(torch.load(out / "rank-0.pt"), torch.load(out / "rank-1.pt"), rtol=0, atol=0)
    broken, unbroken = ((out / run / "weights.safetensors").read_bytes() for run in ("broken", "unbroken"))
    assert broken == unbroken
