import psutil

from whimbrel.cluster.placement import LocalPlacement
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.cuda import driver


def test_each_worker_sees_its_own_gpus_and_has_all_their_memory(monkeypatch):
    monkeypatch.setattr(driver, "obstacle", lambda: None)
    monkeypatch.setattr(driver, "visible_names", lambda: ["4", "5", "6", "7"])
    placement = LocalPlacement(2, EngineSettings(tensor_parallel_size=2))
    workers = [placement.spawn(worker_id) for worker_id in range(2)]
    try:
        assert [psutil.Process(worker.pid).environ()["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["4,5", "6,7"]
        assert workers[0]._settings.gpu_memory_utilization == 0.9
    finally:
        for worker in workers:
            worker.kill()
        placement.close()
