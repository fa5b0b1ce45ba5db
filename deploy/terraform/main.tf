# Alluvium lands a new SQS queue, and optionally a Kinesis stream, in Delta Lake, or mirrors a database there.

terraform {
  required_version = ">= 1.5"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.0"
    }
  }
}

data "aws_partition" "current" {}

data "aws_caller_identity" "current" {}

locals {
  # A message waits out the window and then an invocation. Keep ../template.yaml's values in step.
  timeout    = max(20, floor(var.freshness_seconds / 3))
  window     = min(300, var.freshness_seconds - local.timeout)
  visibility = 6 * local.timeout + local.window
  alarm_age  = max(300, 5 * var.freshness_seconds)

  queues    = var.database == null ? 1 : 0
  databases = 1 - local.queues
  minutes   = max(1, floor(var.freshness_seconds / 60))
  vpcs      = [for database in var.database[*] : database if length(database.subnet_ids) > 0]

  bucket_arn  = "arn:${data.aws_partition.current.partition}:s3:::${var.bucket}"
  source_arns = formatlist("arn:${data.aws_partition.current.partition}:s3:::%s", var.objects[*].bucket)
}

resource "aws_sqs_queue" "messages" {
  count = local.queues

  name                       = var.name
  sqs_managed_sse_enabled    = true
  message_retention_seconds  = 7 * 86400
  visibility_timeout_seconds = local.visibility

  redrive_policy = jsonencode({
    deadLetterTargetArn = aws_sqs_queue.dead_letters[0].arn
    # A bad message goes to the table's dead letters. Only an outage uses these up.
    maxReceiveCount = 100
  })
}

resource "aws_sqs_queue_policy" "notifications" {
  count = var.objects == null ? 0 : local.queues

  queue_url = aws_sqs_queue.messages[0].url

  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "s3.amazonaws.com" }
      Action    = "sqs:SendMessage"
      Resource  = aws_sqs_queue.messages[0].arn
      Condition = {
        ArnEquals    = { "aws:SourceArn" = local.source_arns[0] }
        StringEquals = { "aws:SourceAccount" = data.aws_caller_identity.current.account_id }
      }
    }]
  })
}

resource "aws_sqs_queue" "dead_letters" {
  count = local.queues

  name                    = "${var.name}-dlq"
  sqs_managed_sse_enabled = true
  # Longer than the queue's, since a message keeps its age when it is moved.
  message_retention_seconds = 14 * 86400
}

resource "aws_cloudwatch_log_group" "function" {
  name              = "/aws/lambda/${var.name}"
  retention_in_days = 30
}

resource "aws_iam_role" "function" {
  name = var.name

  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "lambda.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
}

data "aws_iam_policy_document" "function" {
  dynamic "statement" {
    for_each = aws_sqs_queue.messages[*].arn

    content {
      actions   = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:ChangeMessageVisibility", "sqs:GetQueueAttributes"]
      resources = [statement.value]
    }
  }

  dynamic "statement" {
    for_each = compact(var.database[*].user_arn)

    content {
      actions   = ["rds-db:connect"]
      resources = [statement.value]
    }
  }

  statement {
    actions   = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    resources = ["${local.bucket_arn}/${var.prefix}/*"]
  }

  dynamic "statement" {
    for_each = var.glue_database[*]

    content {
      actions = ["glue:GetTable", "glue:CreateTable", "glue:UpdateTable", "glue:CreateDatabase"]
      resources = [
        for name in ["catalog", "database/${statement.value}", "table/${statement.value}/*"] :
        "arn:${data.aws_partition.current.partition}:glue:*:${data.aws_caller_identity.current.account_id}:${name}"
      ]
    }
  }

  # Without this, S3 answers 403 for a log entry that does not exist yet.
  statement {
    actions   = ["s3:ListBucket"]
    resources = [local.bucket_arn]
  }

  statement {
    actions   = ["logs:CreateLogStream", "logs:PutLogEvents"]
    resources = ["${aws_cloudwatch_log_group.function.arn}:*"]
  }

  dynamic "statement" {
    for_each = var.kms_key_arn[*]

    content {
      actions   = ["kms:GenerateDataKey", "kms:Decrypt"]
      resources = [statement.value]
    }
  }

  dynamic "statement" {
    for_each = local.source_arns

    content {
      actions   = ["s3:GetObject", "s3:GetObjectVersion"]
      resources = ["${statement.value}/${var.objects.prefix}*"]
    }
  }

  # Without this, S3 answers 403 for an object that is gone.
  dynamic "statement" {
    for_each = local.source_arns

    content {
      actions   = ["s3:ListBucket", "s3:ListBucketVersions"]
      resources = [statement.value]
    }
  }

  # The trigger polls as this role.
  dynamic "statement" {
    for_each = var.stream[*].arn

    content {
      actions = [
        "kinesis:DescribeStream",
        "kinesis:DescribeStreamSummary",
        "kinesis:ListShards",
        "kinesis:GetShardIterator",
        "kinesis:GetRecords",
      ]
      resources = [statement.value]
    }
  }

  dynamic "statement" {
    for_each = compact(concat(var.stream[*].kms_key_arn, var.objects[*].kms_key_arn))

    content {
      actions   = ["kms:Decrypt"]
      resources = [statement.value]
    }
  }
}

resource "aws_iam_role_policy" "function" {
  name   = "alluvium"
  role   = aws_iam_role.function.id
  policy = data.aws_iam_policy_document.function.json
}

resource "aws_iam_role_policy_attachment" "vpc" {
  count = length(local.vpcs)

  role       = aws_iam_role.function.name
  policy_arn = "arn:${data.aws_partition.current.partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole"
}

resource "aws_lambda_function" "ingest" {
  function_name    = var.name
  filename         = var.package
  source_code_hash = filebase64sha256(var.package)
  runtime          = "provided.al2023"
  handler          = "bootstrap"
  architectures    = [var.architecture]
  memory_size      = var.memory_size
  role             = aws_iam_role.function.arn

  # An invocation ends once it has drained its database, so only a copy takes this long.
  timeout                        = var.database == null ? local.timeout : 900
  reserved_concurrent_executions = var.database == null ? -1 : 1

  dynamic "vpc_config" {
    for_each = local.vpcs

    content {
      subnet_ids         = vpc_config.value.subnet_ids
      security_group_ids = vpc_config.value.security_group_ids
    }
  }

  environment {
    variables = merge({
      DELTA_TABLE_URI       = join("/", concat(["s3://${var.bucket}/${var.prefix}"], var.database[*].tables))
      BUFFER_MORE_QUEUE_URL = join("", aws_sqs_queue.messages[*].url)
      ALLUVIUM_CATALOG      = join("", formatlist("glue://%s", var.glue_database[*]))
      ALLUVIUM_SOURCE       = sensitive(join("", var.database[*].url))
      ALLUVIUM_OBJECTS      = var.objects == null ? "" : "true"
    }, var.environment)
  }

  lifecycle {
    precondition {
      condition     = var.objects == null || (var.database == null && var.stream == null)
      error_message = "objects cannot be used with database or stream."
    }
  }

  # Lambda tests the role's access to the source when a mapping is made.
  depends_on = [aws_iam_role_policy.function, aws_iam_role_policy_attachment.vpc]
}

# The next event does all that a failed or a waiting one would.
resource "aws_lambda_function_event_invoke_config" "no_retries" {
  count = local.databases

  function_name                = aws_lambda_function.ingest.function_name
  maximum_retry_attempts       = 0
  maximum_event_age_in_seconds = 60
}

resource "aws_lambda_event_source_mapping" "messages" {
  count = local.queues

  event_source_arn                   = aws_sqs_queue.messages[0].arn
  function_name                      = aws_lambda_function.ingest.arn
  batch_size                         = 10000
  maximum_batching_window_in_seconds = local.window

  scaling_config {
    maximum_concurrency = var.maximum_concurrency
  }
}

resource "aws_lambda_event_source_mapping" "stream" {
  count = var.stream == null ? 0 : 1

  event_source_arn                   = var.stream.arn
  function_name                      = aws_lambda_function.ingest.arn
  starting_position                  = var.stream.starting_position
  batch_size                         = 10000
  maximum_batching_window_in_seconds = local.window

  # A batch that is too large for the time-out is tried again in halves.
  bisect_batch_on_function_error = true

  # With a limit on either, Lambda would drop a batch during an outage.
  maximum_retry_attempts        = -1
  maximum_record_age_in_seconds = -1
}

resource "aws_cloudwatch_event_rule" "upkeep" {
  name        = var.name
  description = "Has Alluvium drain its database, and do the upkeep that is due."
  # A chore waits for the first event after it is due. Every second one is just past the hour.
  schedule_expression = var.database == null ? "rate(31 minutes)" : "rate(${local.minutes} minute${local.minutes > 1 ? "s" : ""})"
}

resource "aws_cloudwatch_event_target" "upkeep" {
  rule = aws_cloudwatch_event_rule.upkeep.name
  arn  = aws_lambda_function.ingest.arn
}

resource "aws_lambda_permission" "upkeep" {
  function_name = aws_lambda_function.ingest.function_name
  action        = "lambda:InvokeFunction"
  principal     = "events.amazonaws.com"
  source_arn    = aws_cloudwatch_event_rule.upkeep.arn
}
