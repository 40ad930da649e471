import json

import pytest

from h3_engine.errors import InputError
from h3_engine.schema.request import Reference, Request
from h3_studio.cli.batch import BatchLine, group_dependent_lines, read_batch

LINES = [
    json.dumps({"prompt": "Un café\u2028à Paris", "seed": 1, "output": "a.mp4"}, ensure_ascii=False),
    json.dumps({"prompt": "Rain", "first-frame": "in/rain.png", "output": "b.mp4"}),
]


def read_content(directory, content):
    (directory / "jobs.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_batch(directory / "jobs.jsonl"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_newlines_and_blank_lines_are_ignored(tmp_path, encoding, newline):
    assert read_content(tmp_path, newline.join(["", LINES[0], " \t", "", LINES[1]]).encode(encoding)) == [
        BatchLine(2, Request("Un café\u2028à Paris", seed=1), tmp_path / "a.mp4"),
        BatchLine(5, Request("Rain", first_frame=tmp_path / "in/rain.png"), tmp_path / "b.mp4"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "x", "output": "c.mp4"', "not valid JSON at column 34"),
        (b"[" * 100_000, "not valid JSON"),
        (b'["x"]', "write an object"),
        (b'{"prompt": "caf\xe9", "output": "c.mp4"}', "UTF-8"),
        (b'{"prompt": "x"}', "output is missing"),
        (b'{"output": "c.mp4"}', "prompt is missing"),
        (b'{"prompt": "x", "output": "c.mp4", "sead": 1}', "'sead' is unknown"),
        (b'{"prompt": "x", "output": "c.mp4", "ref": "a", "ref": "b"}', "'ref' appears twice"),
        (b'{"prompt": "x", "output": "c.mp4", "ref": [{"path": "a", "from": 1}]}', "'from' is unknown"),
        (b'{"prompt": "x", "output": "c.mp4", "ref": [3]}', "ref is 3"),
        (b'{"prompt": "x", "output": "c.mp4", "lora": 3}', "lora is 3"),
        (b'{"prompt": "x", "output": "in/../a.mp4"}', "a.mp4 is also the output of line 1"),
        (b'{"prompt": "x", "output": "c.mp4", "ref": "c.mp4"}', "c.mp4 is an input of line 2"),
        (b'{"prompt": "x", "output": "jobs.jsonl"}', "is the batch file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_line_fails_alone(tmp_path, line, message):
    first, error, last = read_content(tmp_path, b"\n".join([LINES[0].encode(), line, LINES[1].encode()]))
    assert (first.line_number, last.line_number) == (1, 3)
    assert isinstance(error, InputError)
    assert str(error).startswith("jobs.jsonl, line 2: ")
    assert message in str(error)


def test_line_may_read_earlier_output(tmp_path):
    lines = read_content(tmp_path, "\n".join([*LINES, '{"prompt": "Again", "ref": "a.mp4", "output": "c.mp4"}']))
    assert lines[2].request.references == (Reference(tmp_path / "a.mp4"),)
    assert group_dependent_lines(lines) == [[0, 2], [1]]


@pytest.mark.parametrize(("content", "message"), [("", "is empty"), ("\n\n", "holds no requests")])
def test_file_without_requests_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content)
