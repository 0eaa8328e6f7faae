"""Collects the outcomes of the tasks: prints each one, and saves all of them as JSON."""

import json
import statistics

from benchmarks.gpu.measurement import DIFFERS, OURS
from benchmarks.gpu.workers import INTERRUPTED, SKIPPED
from vicinal.atomic import write_atomically

ROW_FORMAT = "{:42}{:11}{:>10}{:>9}{:>7}  {:18}{:>10}{:>8}"


class Report:
    """Times are in seconds, and a ratio is the fastest peer's time over ours."""

    def __init__(self, output_path, machine, missing_peers):
        self.output_path = output_path
        self.data = {
            "machine": machine,
            "missing_peers": missing_peers,
            "conformance": {"case_count": 0, "passed_count": 0},
            "training_steps": [],
            "segmentation": None,
            "copy_bytes_per_second": None,
            "gpu": [],
            "cpu": [],
            "summary": None,
            "failures": {},
            "unfinished": [],
        }
        self.save()

    def save(self):
        if self.output_path:
            with write_atomically(self.output_path) as temporary_path:
                temporary_path.write_text(json.dumps(self.data, indent=1))

    def iterate_results(self, outcomes):
        """Yield the task and the result of each successful outcome, record the others, and save after each."""
        for task, result, error in outcomes:
            if error is None:
                yield task, result
            elif error in (SKIPPED, INTERRUPTED):
                self.data["unfinished"].append(task.name)
            else:
                self.data["failures"][task.name] = error
            self.save()

    def add_segmentation(self, point_count, result):
        self.data["segmentation"] = {"point_count": point_count, **(result or {"error": "out of memory"})}
        text = f"{result['seconds']:.2f} s, {result['peak_bytes'] / 2**30:.1f} GiB" if result else "out of memory"
        print(f"FlexSegNet on {point_count:,} points in one pass: {text}.")

    def add_copy_bandwidth(self, bandwidth):
        self.data["copy_bytes_per_second"] = bandwidth
        print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. GB/s and share count each input, result and gradient once.\n")
        print(ROW_FORMAT.format("", "", "ms", "GB/s", "share", "best peer", "ms", "ratio"))

    def add_gpu_records(self, name, records, excluded_peers):
        for record in records:
            peer_errors, bandwidth = excluded_peers | record["peer_errors"], self.data["copy_bytes_per_second"]
            throughput = record["byte_count"] / record["seconds"][OURS]
            cells = f"{throughput / 1e9:.0f}", f"{throughput / bandwidth:.0%}" if bandwidth else ""
            self._add_row("gpu", name, record | {"peer_errors": peer_errors}, record["pass"], cells)
            for peer, error in peer_errors.items():
                print(f"    without {peer}: {error.splitlines()[0][:100]}")
                if error == DIFFERS:
                    self.data["failures"][f"{name}, {record['pass']}, {peer}"] = error

    def add_cpu_records(self, name, records):
        for record in records:
            speedup = records[0]["seconds"][OURS] / record["seconds"][OURS]
            self._add_row("cpu", name, record | {"speedup": speedup}, record["thread_count"], (f"{speedup:.1f}x", ""))

    def _add_row(self, section, name, record, variant, cells):
        times = record["seconds"]
        peer = min(times.keys() - {OURS}, key=times.get, default=None)
        ratio = peer and times[peer] / times[OURS]
        self.data[section].append({"name": name, **record, "best_peer": peer, "ratio": ratio})
        peer_cells = (peer, f"{times[peer] * 1e3:.3f}", f"{ratio:.2f}x") if peer else ("none", "", "")
        print(ROW_FORMAT.format(name, str(variant), f"{times[OURS] * 1e3:.3f}", *cells, *peer_cells))

    def print_training_steps(self):
        for step in self.data["training_steps"]:
            skip_count = step["cudagraph_skip_count"]
            print(f"{step['name']}: passes{f', but {skip_count} graphs are not captured' if skip_count else ''}.")

    def summarize_gpu_records(self):
        if ratios := [record["ratio"] for record in self.data["gpu"] if record["ratio"]]:
            mean, worst = statistics.geometric_mean(ratios), min(ratios)
            self.data["summary"] = {"geometric_mean_ratio": mean, "min_ratio": worst}
            self.save()
            print(f"\nOver the best peer: {mean:.2f}x, worst {worst:.2f}x.")

    def finish(self):
        """Return the exit status."""
        unfinished, failures, conformance = (self.data[key] for key in ("unfinished", "failures", "conformance"))
        if unfinished:
            print(
                f"\n{len(unfinished)} cases did not finish within --minutes; the last are",
                *unfinished[-20:],
                sep="\n  ",
            )
        for name, error in failures.items():
            print(f"FAILED {name}: {error}")
        return int(bool(failures) or conformance["passed_count"] < conformance["case_count"])
