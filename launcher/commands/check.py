"""`evenkeel check`."""

from evenkeel.launcher.commands import options


def check(job_file: options.JobFile, overrides: options.Overrides = None) -> None:
    """Validate a job and its data, and print what a run would train on."""
    from evenkeel.jobs.data.inspect.profile import profile
    from evenkeel.jobs.job_file import load_job
    from evenkeel.launcher.console.progress import Terminal
    from evenkeel.launcher.launch import prepare

    job, terminal = load_job(job_file, overrides or ()), Terminal()
    terminal.say("\n".join([*profile(job, prepare(job, (), terminal)), f"{job_file} is ready to run."]))
