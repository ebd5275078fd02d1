"""The site is what the other tests take it for."""

import sys

from support import pools, sites, wait_for

import pulsar_like


def visible(paths):
    """A shell line that prints those of the paths that exist."""
    return "".join(f"if [ -e '{path}' ]; then echo '{path}'; fi; " for path in paths)


def test_each_host_sees_only_its_own_files(site, access_point, laptop):
    spool = site.pool.directory / "spool/job_queue.log"
    paths = [access_point.directory, laptop.directory, spool, pulsar_like.__file__, __file__, laptop.shared]
    everywhere = {str(laptop.shared)}
    software = {pulsar_like.__file__, __file__}

    def seen(host, *options):
        return set(host.cli("run", *options, "--", "sh", "-c", visible(paths))[0].split())

    assert seen(laptop) == seen(access_point, "--set", "should_transfer_files=YES") == everywhere
    assert (
        seen(access_point, "--set", "universe=local")
        == {str(access_point.directory), str(spool)} | software | everywhere
    )
    on_laptop = laptop.cli(visible([*paths, sys.executable]), program=["sh", "-c"])[0]
    assert set(on_laptop.split()) == {str(laptop.directory), sys.executable} | software | everywhere


def test_the_laptop_gets_in_by_its_token(site, laptop):
    laptop.cli("submit", "--set", "requirements=false", "--", "true")
    [ad] = wait_for(lambda: pools.queue(site.pool, "StageInFinish > 0", "AuthTokenSubject"), 30, "the spooled job")
    assert ad["AuthTokenSubject"] == sites.LAPTOP_USER
