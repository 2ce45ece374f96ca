import json
import subprocess
import sys

import pytest
import torch

import fusedet
from fusedet.evaluation import evaluate

# Trains three times in one pair of processes: unbroken, stopped by a full disk, and resumed.
SCRIPT = """
import json, os, sys
from unittest import mock
import torch, torch.distributed as dist
import fusedet
from fusedet.training import epochs

data, out, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
dist.init_process_group("gloo")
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


def test_the_command_trains_on_two_processes_and_scores_each_image_once(data, flags, tmp_path):
    output = torchrun("-m", "fusedet", "train", data, "--out", tmp_path, *flags, "--fusion=cssa", "--accumulate=2")
    assert output.count("epoch 3/3") == 1
    result = json.loads((tmp_path / "run.json").read_text())["result"]
    alone = evaluate(fusedet.load_model(tmp_path), fusedet.open_dataset(data, "val"))
    assert result["step"] == 3 and result["mAP50"] == pytest.approx(alone.map50) and alone.map50 > 0


def test_two_processes_hold_the_same_weights_and_resume_to_the_same_bits(data, tiny, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert "resuming after step 2" in torchrun(tmp_path / "script.py", data, tmp_path, json.dumps(tiny))
    torch.testing.assert_close(torch.load(tmp_path / "rank-0.pt"), torch.load(tmp_path / "rank-1.pt"), rtol=0, atol=0)
    broken, unbroken = ((tmp_path / run / "weights.safetensors").read_bytes() for run in ("broken", "unbroken"))
    assert broken == unbroken
