import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
# The version lives in the shared module, so that every vendored copy carries it.
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "pulsar_like/htcondor/__init__.py").read_text())[0]

setup(
    name="pulsar_like",
    version=VERSION,
    description="Run jobs on HTCondor: the true outcome, no job lost or started twice, the same answer in every host",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    packages=find_packages(include=["pulsar_like", "pulsar_like.*", "snakemake_executor_plugin_pulsar_like"]),
    package_data={"pulsar_like": ["py.typed"], "pulsar_like.htcondor": ["LICENSE"]},
    python_requires=">=3.10",
    install_requires=["PyYAML>=5.4", "typing-extensions>=4.0", "click>=8.0", "rich>=12.0"],
    extras_require={
        "htcondor": ['htcondor>=23.10,!=24.0.*; sys_platform == "linux"'],
        "functions": ["cloudpickle>=3.0"],
        "metrics": ["prometheus-client>=0.20"],
        "mongo": ["pymongo>=4.6"],
        "snakemake": ["snakemake>=9.16.3,<10"],
        "test": [
            "pytest>=8",
            "pytest-timeout>=2.3",
            "pytest-xdist>=3.5",
            "hypothesis>=6.100",
            "greenlet>=3",
            "dask>=2024.1",
        ],
    },
    entry_points={
        "console_scripts": ["pulsar-like = pulsar_like.cli:main"],
        "pulsar_like.managers": [
            "queued_htcondor = pulsar_like.managers.queued:QueuedHTCondorManager",
            "queued_condor = pulsar_like.managers.queued:QueuedCondorManager",
            "local = pulsar_like.managers.local:LocalManager",
            "scripted = pulsar_like.managers.scripted:ScriptedManager",
        ],
        "pytest11": ["pulsar_like = pulsar_like.sandbox.pytest_plugin"],
    },
    classifiers=[
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3",
        "Topic :: System :: Distributed Computing",
        "Typing :: Typed",
    ],
)
