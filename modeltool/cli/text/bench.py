"""Text for the report of bench."""

from modeltool.api.bench import BenchReport
from modeltool.reports.tables import blocks, facts, size, table


def bench_text(report: BenchReport) -> str:
    headers = ["model", "backend", "batch", "threads", "runs", "p50 ms", "p90 ms", "p99 ms", "samples/s", "host memory"]
    rows = [
        [
            *(result.model, result.backend, result.batch_size, result.threads, result.runs),
            *(result.p50_ms, result.p90_ms, result.p99_ms),
            round(result.throughput) if result.throughput > 100 else result.throughput,
            *(None if count is None else size(count) for count in (result.peak_host_bytes, result.peak_gpu_bytes)),
            result.speedup_spread and "{:.2f}× ({:.2f} to {:.2f})".format(result.speedup or 0, *result.speedup_spread),
            result.first_token_ms,
        ]
        for result in report.results
    ]
    headers += ["GPU memory", "speed-up (middle half)", "first token ms"]
    if report.results[0].tokens_per_second:
        headers[headers.index("samples/s")] = "tokens/s"
    shown = [at for at in range(len(headers)) if any(row[at] is not None for row in rows)]
    body = table([headers[at] for at in shown], ([row[at] for at in shown] for row in rows))
    profiles = (
        table(
            (f"{result.model}, batch {result.batch_size}, {result.threads} thread(s)", "calls", "ms", "%"),
            ((row.operator, row.calls, row.ms, round(row.share, 1)) for row in result.operators),
        )
        for result in report.results
    )
    machine = [("CPU", report.cpu)]
    if report.gpu:
        machine += [("GPU", report.gpu), ("TF32", "on" if report.tf32 else "off")]
    return blocks(body, *profiles, facts(*machine))
