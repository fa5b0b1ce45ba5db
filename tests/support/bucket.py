"""A bucket of input on the S3 server, and the messages that announce its objects."""

import json
import uuid
from urllib.parse import quote_plus

from .program import lines


class Bucket:
    def __init__(self, client):
        self.client, self.name = client, f"input-{uuid.uuid4().hex}"
        client.create_bucket(Bucket=self.name)

    def __str__(self):
        return f"s3://{self.name}"

    def put(self, key, body):
        """Stores bytes, or records as JSON Lines. Gives S3's notification."""
        body = body if isinstance(body, bytes) else lines(body)
        reply = self.client.put_object(Bucket=self.name, Key=key, Body=body)
        facts = {"key": quote_plus(key, safe="/"), "size": len(body), "eTag": reply["ETag"].strip('"')}
        facts |= {"versionId": reply["VersionId"]} if "VersionId" in reply else {}
        return notification(self.name, facts)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def gets(self, proxy):
        """The requests for its objects."""
        return [it for it in proxy.requests if it.path.startswith(f"/{self.name}/") and it.kind != "list"]


def notification(bucket, facts, name="ObjectCreated:Put"):
    s3 = {"s3SchemaVersion": "1.0", "bucket": {"name": bucket}, "object": facts}
    return {"Records": [{"eventVersion": "2.1", "eventSource": "aws:s3", "eventName": name, "s3": s3}]}


def through_sns(message):
    return {"Type": "Notification", "TopicArn": "arn:aws:sns:us-east-1:000000000000:t", "Message": json.dumps(message)}


def through_eventbridge(message, key, kind="Object Created"):
    s3 = message["Records"][0]["s3"]
    facts = {"key": key, "size": s3["object"]["size"], "etag": s3["object"]["eTag"]}
    return {"detail-type": kind, "source": "aws.s3", "detail": {"bucket": s3["bucket"], "object": facts}}
