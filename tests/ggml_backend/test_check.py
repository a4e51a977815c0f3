import parity


def test_the_device_is_exact_on_plain_and_on_packed_weights(builds, with_backend, monkeypatch):
    monkeypatch.setenv(*with_backend.popitem())
    prefix = builds["x64"].registry.parents[1]
    report = parity.check(backend="Parity", llama=prefix, select="q4_0 and (matmul or get_rows)")
    kernels = [f"{op} Q4_0{buffer}" for op in ("matmul", "get_rows") for buffer in ("", "/parity_packed")]
    kernels.append("MUL_MAT")  # the node, in every layout
    assert {it.kernel: it.verdict for it in report.results} == dict.fromkeys(kernels, "exact")
    assert all("x64" in it.reference for it in report.results)


def test_whole_graphs_run_on_the_device(builds, with_backend, monkeypatch):
    monkeypatch.setenv(*with_backend.popitem())
    report = parity.check(backend="Parity", llama=builds["x64"].registry.parents[1], select="mixtral and not /")
    assert (report.exit_status, [result.kernel for result in report.checked]) == (0, ["model mixtral"])
