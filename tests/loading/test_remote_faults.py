"""Servers that refuse, fail, stall or change an object, and the credentials sent to them."""

import base64
import os
import subprocess
import sys
import traceback

import numpy as np
import pytest

import slabio
from slabio.engine.storage import remote
from tests.loading.test_remote import VALUES, write, write_step
from tests.servers import CUT, DROP, IMPATIENT, STALL
from tests.support import assert_same

HASTY = IMPATIENT | {"client_options": {"timeout": "300ms"}}
SECRET = "hush-4711"


@pytest.mark.parametrize("name", ["four.nc", "a.npy", "a.csv"])
@pytest.mark.parametrize("fault", [403, 503, DROP, CUT])
def test_a_lasting_fault_at_any_request_is_an_error(web, name, fault):
    url = f"{web.url}/{write(web.folder / name).name}"
    slabio.load(url)
    ranges = [wanted for _, wanted in web.requests]
    assert len(ranges) > 1
    for spoilt in dict.fromkeys([*ranges[:3], ranges[-1]]):
        web.fault = lambda _, wanted, spoilt=spoilt: fault if wanted == spoilt else None
        with pytest.raises(PermissionError if fault == 403 else OSError, match=name):
            slabio.load(url, storage_options=IMPATIENT)


def test_a_stall_is_an_error_and_a_passing_fault_is_not(web):
    url = f"{web.url}/{write(web.folder / 'a.npy').name}"
    faults = iter([503, None, CUT])
    web.fault = lambda *_: next(faults, None)
    assert_same(slabio.load(url, storage_options=IMPATIENT).local, VALUES)
    web.fault = lambda *_: STALL
    with pytest.raises(OSError, match=r"a\.npy"):
        slabio.load(url, storage_options=HASTY)


def test_a_fault_in_the_metadata_of_one_of_many_files_is_an_error(web):
    for n in range(3):
        write_step(web.folder / f"{n}.nc", n, 40_000)
    web.fault = lambda key, wanted: 403 if key == "1.nc" and "=0-" not in wanted else None
    with pytest.raises(PermissionError, match=r"1\.nc"):
        slabio.load([f"{web.url}/{n}.nc" for n in range(3)], "v", concat="time")


def test_a_fault_that_one_rank_meets_is_an_error_on_all(web, mpi):
    size = write(web.folder / "a.npy").stat().st_size
    web.fault = lambda _, wanted: 403 if wanted.endswith(f"-{size - 1}") else None
    script = f"""if True:
        import sys, pytest, slabio
        with pytest.raises(PermissionError, match="a.npy"):
            slabio.load(sys.argv[1])
        keys = {{"secret_access_key": "{SECRET}" * (1 + slabio.world().rank)}}
        with pytest.raises(ValueError, match="storage_options") as caught:
            slabio.load("s3://bucket/a.npy", storage_options=keys)
        assert "{SECRET}" not in str(caught.value)
    """
    mpi(2, "-c", script, f"{web.url}/a.npy")


@pytest.mark.parametrize("etags", [True, False])
@pytest.mark.parametrize("change", ["values", "shorter", "removed"])
def test_one_version_is_read_throughout(web, change, etags):
    path, web.gives_etags = write(web.folder / "a.npy"), etags
    os.utime(path, (0, 10**9))
    new = VALUES[:10] if change == "shorter" else VALUES + 1
    variable = slabio.open(url := f"{web.url}/a.npy")["data"]
    changes = [path.unlink if change == "removed" else lambda: write(path, new)]
    web.fault = lambda _, wanted: _once(changes, wanted)
    if change == "removed":
        with pytest.raises(FileNotFoundError):
            slabio.load(url)
    else:
        assert_same(slabio.load(url).local, new)
    assert not changes
    with pytest.raises(OSError, match=r"changed while it was read|has been removed"):
        variable[...]


def _once(changes, wanted):
    """Make the change just before the first request for values."""
    if changes and wanted and not wanted.startswith("bytes=0-"):
        changes.pop()()


def test_a_server_that_ignores_ranges_works_up_to_a_size(web, monkeypatch):
    url, web.gives_ranges = f"{web.url}/{write(web.folder / 'gzip.h5').name}", False
    assert_same(slabio.load(url).local, VALUES)
    assert len(web.requests) == 1
    monkeypatch.setattr(remote, "LARGEST_WITHOUT_RANGES", 100_000)
    with pytest.raises(
        OSError, match="ignores requests for ranges; that works up to 100,000 bytes"
    ):
        slabio.load(url)


@pytest.mark.parametrize("status", [400, 403, 404, 503])
@pytest.mark.parametrize("place", ["query", "password", "header", "token", "environment", "sas"])
def test_credentials_are_sent_and_never_shown(web, monkeypatch, caplog, place, status):
    url, options, sent = f"{web.url}/b/a.npy", dict(IMPATIENT), SECRET
    if place == "query":
        url += f"?signature={SECRET}"
    elif place == "password":
        url = url.replace("//", f"//me:{SECRET}@")
        sent = base64.b64encode(f"me:{SECRET}".encode()).decode()
    elif place == "header":
        options["client_options"] = {"default_headers": {"Authorization": f"Bearer {SECRET}"}}
    elif place == "sas":
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
        url = "az://b/a.npy"
        options |= {"endpoint": web.url, "sas_key": f"sig={SECRET}"}
    else:
        url = "s3://b/a.npy"
        options |= {"session_token": SECRET} if place == "token" else {}
        monkeypatch.setenv("AWS_SESSION_TOKEN" if place == "environment" else "UNUSED", SECRET)
    (web.folder / "b").mkdir()
    np.save(web.folder / "b/a.npy", np.arange(3))
    caplog.set_level(1)
    dataset = slabio.open(url, storage_options=options)
    assert dataset["data"][...].tolist() == [0, 1, 2]
    assert all(sent in request for request in web.seen)
    with pytest.raises(ValueError, match=r"a\.npy") as refused:
        slabio.load([url, url], storage_options=options)
    web.fault = lambda *_: status
    with pytest.raises(OSError, match=r"a\.npy") as failed:
        slabio.load(url, storage_options=options)
    errors = [*traceback.format_exception(failed.value), str(refused.value)]
    shown = "".join([*errors, repr(dataset), repr(dataset["data"]), caplog.text])
    assert SECRET not in shown and sent not in shown


def test_the_command_and_bad_settings_show_no_credentials(web, mpi):
    write(web.folder / "a.npy")
    done = mpi(0, "-m", "slabio", "info", f"{web.url}/a.npy?signature={SECRET}")
    assert "a.npy" in done.stdout and SECRET not in done.stdout + done.stderr
    for url, options in (
        (f"s3://key:{SECRET}@b/a.npy", None),
        ("s3://b/a.npy", {"client_options": {"proxy_url": f"http://me:{SECRET}@127.0.0.1:x"}}),
    ):
        with pytest.raises(ValueError, match="storage_options") as caught:
            slabio.load(url, storage_options=options)
        assert SECRET not in str(caught.value)


FAILING_FILE = """
import io, sys, slabio

class Failing(io.FileIO):
    def read(self, size):
        raise OSError(5, "gone")

try:
    slabio.open(Failing(sys.argv[1]), format="hdf5")
except OSError as error:
    print(error.strerror)
"""


def test_a_process_ends_well_after_a_fault_while_hdf5_opened_a_file(tmp_path):
    command = [sys.executable, "-c", FAILING_FILE, write(tmp_path / "four.nc")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "gone\n")
