"""What an earlier release offered still works, and what it stored still opens. Additions are free.

Each folder of data/releases was written by that release itself, through scripts/record_release.py.
"""

import json
import shutil
import zlib
from pathlib import Path

import pytest
from packaging.version import Version

import runner
from support import ROOT, run_process
from support import release as uses

RELEASES = sorted((ROOT / "tests/data/releases").iterdir())
RECORDS = {folder: json.loads((folder / "release.json").read_text()) for folder in RELEASES}
KEY = "a key"


def each(section):
    """Runs a test for each entry in that section of each release's record."""
    cases = [
        pytest.param(folder, name, entry, id=f"{folder.name} {name}")
        for folder, record in RECORDS.items()
        for name, entry in record[section].items()
    ]
    return pytest.mark.parametrize(("folder", "name", "recorded"), cases)


each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def tiny(whisper_tiny):
    if whisper_tiny != "tiny":
        pytest.skip("the records name Whisper tiny, and this run has a stand-in for it")


@pytest.fixture(scope="module")
def examples(tiny, tmp_path_factory):
    return uses.examples(tmp_path_factory.mktemp("examples"))


@pytest.fixture(scope="module")
def address(tiny):
    with uses.served(RUNNER_API_KEY=KEY) as address:
        yield address


@pytest.fixture
def talk(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uses.write_talk(tmp_path / "talk.wav")


def test_the_version_is_later_than_the_first_recorded(cli):
    assert Version(runner.__version__) > Version(RELEASES[0].name)
    assert runner.__version__ in cli("--version").out


@each("commands")
def test_a_command_takes_its_earlier_options(cli, folder, name, recorded):
    for spelling in recorded:
        if "--threads=2" in recorded:
            # Options are checked in order: a bad last one shows that the other was taken.
            code, _, err = cli(*name.split(), spelling, "--threads=the last")
            assert code == 2 and "the last" in err, f"{spelling}: {err}"
        elif name in ("", "backends"):
            assert cli(*((name, spelling) if name else (spelling, "backends"))).code == 0
        else:  # it would change or need a file; an unknown option is refused before the help
            assert cli(*name.split(), spelling, "--help").code == 0, spelling
    assert [cli(*name.split(), flag).code for flag in ("-h", "--help")] == [0, 0]


@each("reports")
def test_a_json_report_keeps_its_fields(cli, tiny, monkeypatch, folder, name, recorded):
    monkeypatch.chdir(ROOT)
    code, out, err = cli(*name.split(), "--format", "json")
    assert code == 0, err
    assert set(recorded) - uses.shape(json.loads(out)) == set()


def test_the_environment_variables_keep_their_meanings(cli, monkeypatch):
    demo = "rwkv", "--model", "demo", "--prompt", "It", "-n", 1, "--format", "json"
    monkeypatch.setenv("RUNNER_BACKEND", "cpu")
    assert json.loads(cli(*demo).out)["backend"] == "cpu"
    monkeypatch.setenv("RUNNER_DEBUG", "1")
    assert "Traceback" in cli("rwkv", "--model", "./absent.pth", "--prompt", "It").err
    monkeypatch.setenv("RUNNER_KERNELS", "portable")
    statuses = {each["name"]: each for each in json.loads(run_process("backends", "-fjson").stdout)}
    assert not statuses["accelerate"]["available"] or "portable" in statuses["accelerate"]["device"]
    monkeypatch.setenv("_RUNNER_COMPLETE", "zsh_source")
    assert b"compdef" in run_process().stdout


@each_release
def test_the_server_answers_earlier_requests(address, folder):
    for request in RECORDS[folder]["requests"]:
        then, now = request["answer"], uses.ask(address, request, KEY)
        assert (now["status"], now["type"]) == (then["status"], then["type"]), request
        assert set(then["shape"]) - set(now["shape"]) == set(), request["route"]
    assert uses.ask(address, {"route": "GET /v1/models"}, "another key")["status"] == 401


@each_release
def test_the_public_names_stay(folder):
    assert set(RECORDS[folder]["names"]) - set(runner.__all__) == set()


@each("classes")
def test_a_class_keeps_its_bases_and_members(examples, folder, name, recorded):
    public = getattr(runner, name)
    if "bases" in recorded:
        assert set(recorded["bases"]) <= {base.__name__ for base in public.__mro__}
        return
    instance = examples[0][name]
    assert isinstance(instance, public)
    assert [member for member in recorded["members"] if not hasattr(instance, member)] == []
    assert uses.fields(instance)[: len(recorded["fields"])] == recorded["fields"]


@pytest.mark.filterwarnings("ignore:read.. is empty")
@each("calls")
def test_a_function_takes_its_earlier_arguments(examples, folder, name, recorded):
    instances, arguments = examples
    owner, _, member = name.rpartition(".")
    function = getattr(instances[owner] if owner else runner, member)
    assert uses.positional(function)[: len(recorded["positional"])] == recorded["positional"]
    needed = arguments.get(name, {})
    for keywords in (needed, recorded["defaults"] | needed):
        function(**keywords)
        shutil.rmtree(needed.get("output", ""), ignore_errors=True)


@each_release
def test_a_stored_state_goes_on_as_it_did(folder):
    model, recorded = runner.load_rwkv("demo", backend="cpu"), RECORDS[folder]["state"]
    state = model.load_state(folder / "rwkv.state")
    assert recorded == {
        "position": state.position,
        "text": model.generate(" the", state=state, **uses.GREEDY).read(),
        "log_likelihood": pytest.approx(model.score(" the sea", state=state).log_likelihood, 1e-4),
    }


@each_release
def test_a_converted_model_scores_as_it_did(folder):
    score = runner.load_rwkv(folder / "converted", backend="cpu").score(list(range(1, 33)))
    assert score.log_likelihood == pytest.approx(
        RECORDS[folder]["converted"]["log_likelihood"], 1e-4
    )


@each_release
def test_a_stored_baseline_still_passes_and_can_still_fail(cli, folder):
    compare = "compare", "rwkv", "-p", uses.PROMPT, "-n", 8, "--against", folder / "baseline.json"
    assert cli(*compare, "-m", "demo").code == 0
    assert cli(*compare, "-m", "demo", "--backends", "auto:int4", "--tolerance", 1e-4).code == 3


@each_release
def test_a_stored_transcript_opens_whole(cli, folder):
    stored = json.loads((folder / "transcript.json").read_text())
    again = json.loads(cli("format", folder / "transcript.json", "-f", "json").out)
    assert again == stored | {"version": 1}
    subtitles = cli("format", folder / "transcript.json", "-f", "srt")
    assert subtitles == (0, (folder / "transcript.srt").read_text(), "")


def resume(cli, journal, output, options):
    Path(".runner-resume").mkdir()
    Path(".runner-resume", f"{output}.journal").write_bytes(journal)
    result = cli("whisper", "-m", "tiny", "talk.wav", "-o", output, "--resume", *options.split())
    assert result == (0, "", "")
    return Path(output).read_text()


@each("journals")
def test_a_finished_transcript_stays_finished(cli, talk, folder, name, recorded):
    Path(name).write_text("corrected")
    journal = (folder / f"{name}.finished.journal").read_bytes()
    assert resume(cli, journal, name, recorded) == "corrected"


@each("journals")
def test_a_half_done_transcript_goes_on(cli, talk, folder, name, recorded):
    header, *lines = (folder / f"{name}.half-done.journal").read_bytes().splitlines()
    # A word that nobody said shows that the stored window was kept, and not decoded again.
    windows = [line[9:].replace(b"Hello", b"Howdy") for line in lines]
    journal = header + b"\n" + b"".join(b"%08x %s\n" % (zlib.crc32(w), w) for w in windows)
    text = resume(cli, journal, name, recorded)
    text = json.loads(text)["text"] if name.endswith(".json") else text
    assert (text.count("Howdy"), text.count("Hello"), text.count("computer")) == (1, 2, 3)
