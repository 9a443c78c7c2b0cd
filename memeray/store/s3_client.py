"""Calls to S3 that outlast an outage, and whose errors name their cause but never a credential."""

import socket
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

from memeray.errors import Failure, UserError
from memeray.progress import say

Result = TypeVar("Result")

THREADS = 16
_OUTAGE_SECONDS = 180
_MISSING = ("404", "NoSuchKey")
_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
_PASSING = ("ConditionalRequestConflict", "RequestTimeout", "SlowDown", "429")

_creating = threading.Lock()


@cache
def _client() -> Any:
    import boto3
    from botocore.config import Config

    retries = {"mode": "standard", "total_max_attempts": 1}
    try:
        return boto3.Session().client("s3", config=Config(retries=retries, connect_timeout=5, max_pool_connections=64))
    except ValueError:
        # Its message would quote the address, which may hold a password.
        raise UserError(
            "AWS_ENDPOINT_URL or the AWS region is malformed. Write http://HOST:PORT, or unset it."
        ) from None


def call(uri: str, operation: Callable[[Any, str, str], Result], patience: float = _OUTAGE_SECONDS) -> Result:
    """`operation(client, bucket, key)`, repeated whole, since botocore would not retry a body that breaks off."""
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    bucket, _, key = uri.removeprefix("s3://").partition("/")
    deadline, pause = None, 0.1
    while True:
        try:
            with _creating:
                client = _client()
            return operation(client, bucket, key)
        except exceptions.ClientError as error:
            cause = _passing_cause(error.response, uri, bucket)
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            HTTPError,
        ) as error:
            cause = type(error).__name__
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise UserError(
                f"{socket.gethostname()} has no AWS credentials for {uri}. Give every node a role, a profile, "
                "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        except exceptions.BotoCoreError as error:
            raise UserError(f"Cannot use {uri} ({type(error).__name__}). Check it, and the AWS settings.") from None
        server = urlsplit(client.meta.endpoint_url).netloc.rpartition("@")[2]
        deadline = deadline or time.monotonic() + patience
        if time.monotonic() > deadline:
            raise Failure(f"S3 at {server} does not answer for {uri} ({cause}). Check it, and AWS_ENDPOINT_URL.")
        if 3 < pause < 5 and threading.current_thread() is threading.main_thread():
            say(f"S3 at {server} does not answer ({cause}). Waiting for it, for up to {patience:.0f} s.")
        time.sleep(pause)
        pause = min(2 * pause, 5)


def _passing_cause(response: dict[str, Any], uri: str, bucket: str) -> str:
    """Raises for whatever waiting will not mend. Only the code is shown, as S3's messages can quote a key."""
    code, status = response["Error"].get("Code", ""), response["ResponseMetadata"]["HTTPStatusCode"]
    if code in _MISSING:
        raise FileNotFoundError(uri) from None
    if code == "PreconditionFailed":
        raise FileExistsError(uri) from None
    if code == "InvalidRange":
        raise EOFError(uri) from None
    if code == "NoSuchBucket":
        raise UserError(f"There is no bucket {bucket}. Create it, or check its name and AWS_ENDPOINT_URL.") from None
    if code in _FULL:
        raise Failure(f"The storage that holds {uri} is full. Make room on it.") from None
    if code not in _PASSING and (status < 500 or code == "NotImplemented"):
        raise UserError(
            f"S3 refused {socket.gethostname()} for {uri} ({code}). Check that node's AWS credentials and permissions."
        ) from None
    return code
