"""Starting runs: one from run.sh, a sweep of them, or a Slurm job.

run.sh passes through here before anything is installed, so this file imports nothing.
"""
