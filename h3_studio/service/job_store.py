"""The SQLite database from which a restarted server recovers its jobs."""

import json
import logging
import sqlite3
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from h3_engine.errors import H3Error
from h3_engine.schema.request import Request, StreamRequest
from h3_engine.schema.validators import validate_value
from h3_studio.service.jobs import Clip, Job, JobSpec, JobStatus

_VERSION = 1
_PLAIN_FIELDS = ("id", "created_at", "started_at", "finished_at", "crash_count")
_SETUP_SCRIPT = """
PRAGMA secure_delete = ON;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, record BLOB NOT NULL, crc32 INTEGER NOT NULL);
"""

logger = logging.getLogger(__name__)


class JobStore:
    """One row of JSON per job. The caller serializes access. Without a `path`, nothing outlives the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._connection = self._open_connection()

    def load_jobs(self) -> list[Job]:
        """Return the stored jobs, oldest first. Corrupt records are deleted, and a corrupt database is replaced."""
        try:
            self._connection.executescript(_SETUP_SCRIPT)
            rows = self._connection.execute("SELECT id, record, crc32 FROM jobs").fetchall()
        except sqlite3.OperationalError as error:  # the disk or its permissions, not the content
            raise H3Error(f"The job database {self._path} cannot be opened ({error}); check that disk.") from None
        except sqlite3.DatabaseError as error:
            assert self._path is not None
            logger.error("The job database %s is corrupt (%s), so its jobs are lost.", self._path, error)
            self._connection.close()
            self._path.unlink()
            self._connection = self._open_connection()
            return self.load_jobs()
        jobs = []
        for job_id, record, checksum in rows:
            try:
                if zlib.crc32(record) != checksum:
                    raise ValueError("wrong checksum")
                jobs.append(_deserialize_job(json.loads(record)))
            except (ValueError, KeyError, TypeError) as error:
                logger.error("A job's record cannot be read (%s), so it is deleted.", type(error).__name__)
                self.delete_job(job_id)
        return sorted(jobs, key=lambda job: job.created_at)

    def save_job(self, job: Job) -> None:
        record = json.dumps(_serialize_job(job), default=str).encode()
        self._execute_statement("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?)", job.id, record, zlib.crc32(record))

    def delete_job(self, job_id: str) -> None:
        self._execute_statement("DELETE FROM jobs WHERE id = ?", job_id)

    def close(self) -> None:
        """Close the database, and delete it if it holds no job."""
        is_empty = self._connection.execute("SELECT 1 FROM jobs").fetchone() is None
        self._connection.close()
        if is_empty and self._path is not None:
            self._path.unlink(missing_ok=True)

    def _open_connection(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path or ":memory:", check_same_thread=False, autocommit=True)

    def _execute_statement(self, statement: str, *parameters: Any) -> None:
        try:
            self._connection.execute(statement, parameters)
        except sqlite3.DatabaseError as error:
            message = f"The server cannot write its job database ({error}); try again later."
            raise H3Error(message, code="storage_error") from None


def _serialize_job(job: Job) -> dict[str, Any]:
    return {name: getattr(job, name) for name in (*_PLAIN_FIELDS, "status", "output_directory", "is_stream")} | {
        "version": _VERSION,
        "spec": asdict(job.spec),
        "clips": [asdict(clip) for clip in job.clips],
        "error": job.error and {"message": str(job.error), "code": job.error.code, "param": job.error.param},
    }


def _deserialize_job(record: dict[str, Any]) -> Job:
    if record["version"] != _VERSION:
        raise ValueError(f"unknown version {record['version']}")
    spec = record["spec"]
    spec["request"] = validate_value(StreamRequest if record["is_stream"] else Request, spec["request"])
    spec |= {name: spec[name] and Path(spec[name]) for name in ("upload_directory", "journal_directory")}
    job = Job(JobSpec(**spec), Path(record["output_directory"]))
    for name in _PLAIN_FIELDS:
        setattr(job, name, record[name])
    job.status = JobStatus(record["status"])
    job.events = [Clip(Path(clip["path"]), clip["report"], clip["prompt"]) for clip in record["clips"]]
    job.error = record["error"] and H3Error(**record["error"])
    return job
