"""Amazon MSK's IAM login: tokens from AWS's signer library, and the IAM action for each Kafka operation."""

import time
from typing import Any

from geowatch.brokers.errors import LoginFailed

_REUSE_SECONDS = 60
"""A token from the default credential chain is reused this long, since the chain may ask a server."""
_ACTIONS = {
    ("topic", "Describe"): ["DescribeTopic"],
    ("topic", "DescribeConfigs"): ["DescribeTopicDynamicConfiguration"],
    ("topic", "Read"): ["DescribeTopic", "ReadData"],
    ("topic", "Write"): ["DescribeTopic", "WriteData"],
    ("topic", "Create"): ["DescribeTopic", "CreateTopic"],
    ("group", "Describe"): ["DescribeGroup"],
    ("group", "Read"): ["DescribeGroup", "AlterGroup"],
    ("transactional_id", "Write"): ["DescribeTransactionalId", "AlterTransactionalId"],
}

_default_tokens: dict[str, tuple[float, str]] = {}


def iam_token(region: str, keys: tuple[str, str] | None) -> str:
    """Sign a login with an access key id and its secret, or else with the default credential chain."""
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        from botocore.credentials import CredentialProvider, Credentials
        from botocore.exceptions import BotoCoreError, ClientError
    except ModuleNotFoundError:
        raise LoginFailed("AWS_MSK_IAM needs an extra: pip install 'geowatch-streams[msk]'.") from None

    if keys is not None:
        credentials = Credentials(*keys)

        class GivenKeys(CredentialProvider):  # type: ignore[misc]
            def load(self) -> Any:
                return credentials

        return str(MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(region, GivenKeys())[0])
    if _default_tokens.get(region, (0, ""))[0] <= time.monotonic():
        try:
            token, _ = MSKAuthTokenProvider.generate_auth_token(region)
        except (BotoCoreError, ClientError, AttributeError, ValueError):
            # The signer raises AttributeError when the chain finds nothing.
            raise LoginFailed(
                "AWS's credential chain gave no keys: use an IAM role, or set username and password_file."
            ) from None
        _default_tokens[region] = time.monotonic() + _REUSE_SECONDS, token
    return _default_tokens[region][1]


def iam_statement(region: str, operation: str, kind: str, name: str) -> str:
    """Return the actions that an IAM policy must allow for one Kafka operation, and their resource."""
    actions = " and ".join(
        f"kafka-cluster:{action}" for action in _ACTIONS.get((kind, operation), [operation])
    )
    pattern = f"{name}*" if kind == "transactional_id" else name
    return f"{actions} on {_arn(region, kind.replace('_', '-'))}/{pattern}"


def connect_statement(region: str, *, writes: bool) -> str:
    actions = "kafka-cluster:Connect" + (" and kafka-cluster:WriteDataIdempotently" if writes else "")
    return f"{actions} on {_arn(region, 'cluster')}"


def _arn(region: str, kind: str) -> str:
    return f"arn:aws:kafka:{region}:ACCOUNT:{kind}/CLUSTER/*"
