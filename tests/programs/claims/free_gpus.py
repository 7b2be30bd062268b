"""Jobs take the free GPUs, and wait for them."""

from tests.programs.starts.claims import holders, start

first = start("1")
assert first.stdout.readline() == "0\n"
second = start("1")
assert second.stdout.readline() == "1\n"
assert holders() == [first.pid, second.pid]
refused, late = start("1"), start("1", "--wait", "0.2")
assert refused.wait() == late.wait() == 125 and "gave up" in late.stderr.read()
assert f"gpu:1 claimed by process {second.pid} (root, sh)" in refused.stderr.read()
both = start("2", "--wait")
assert "waiting: 2 GPU(s)" in both.stderr.readline()
first.communicate("\n")
assert "and 1 free" in both.stderr.readline()
assert first.returncode == 0 and holders() == [None, second.pid]
second.kill()
assert both.stdout.readline() == "0,1\n" and second.stdout.read() == ""
both.stdin.close()
assert both.wait() == 1 and holders() == [None, None]
