"""Only a request that some GPUs can meet waits."""

from tests.programs.starts.claims import start

job = start("2")
job.stdout.readline()
for wrong, says in (("--nics=nosuch", "leaves no NIC"), ("--cores-per-worker=2", "only 1 may")):
    hopeless = start("1", "--wait", "30", wrong)
    assert says in hopeless.stderr.readline() and hopeless.wait() == 125
for cpu in "01":  # the other GPU's slice would do
    patient = start("1", "--wait", "--reserve", f"cpu:{cpu}")
    assert "waiting" in patient.stderr.readline()
    patient.kill()
job.kill()
