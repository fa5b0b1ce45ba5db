resource "aws_cloudwatch_metric_alarm" "age" {
  count = local.queues

  alarm_name          = "${var.name}-age"
  alarm_description   = "The table is falling behind its queue."
  namespace           = "AWS/SQS"
  metric_name         = "ApproximateAgeOfOldestMessage"
  dimensions          = { QueueName = aws_sqs_queue.messages[0].name }
  statistic           = "Maximum"
  period              = 300
  evaluation_periods  = 2
  comparison_operator = "GreaterThanThreshold"
  threshold           = local.alarm_age
  treat_missing_data  = "notBreaching"
  alarm_actions       = var.alarm_topic_arn[*]
}

resource "aws_cloudwatch_metric_alarm" "iterator_age" {
  count = var.stream == null ? 0 : 1

  alarm_name          = "${var.name}-iterator-age"
  alarm_description   = "The table is falling behind its stream. Records that outlive the stream's retention are lost."
  namespace           = "AWS/Lambda"
  metric_name         = "IteratorAge"
  dimensions          = { FunctionName = aws_lambda_function.ingest.function_name }
  statistic           = "Maximum"
  period              = 300
  evaluation_periods  = 2
  comparison_operator = "GreaterThanThreshold"
  threshold           = 1000 * local.alarm_age
  treat_missing_data  = "notBreaching"
  alarm_actions       = var.alarm_topic_arn[*]
}

resource "aws_cloudwatch_metric_alarm" "dead_letters" {
  count = local.queues

  alarm_name          = "${var.name}-dlq"
  alarm_description   = "Messages have used up their deliveries, and wait in the DLQ."
  namespace           = "AWS/SQS"
  metric_name         = "ApproximateNumberOfMessagesVisible"
  dimensions          = { QueueName = aws_sqs_queue.dead_letters[0].name }
  statistic           = "Maximum"
  period              = 300
  evaluation_periods  = 1
  comparison_operator = "GreaterThanThreshold"
  threshold           = 0
  # An idle queue sends no metrics, though its messages are still there.
  treat_missing_data = "ignore"
  alarm_actions      = var.alarm_topic_arn[*]
}

resource "aws_cloudwatch_metric_alarm" "retained_wal" {
  count = local.databases

  alarm_name          = "${var.name}-retained-wal"
  alarm_description   = "PostgreSQL holds over 10 GiB of WAL for the mirror. Look for errors, or a long transaction."
  namespace           = "Alluvium"
  metric_name         = "RetainedWalBytes"
  dimensions          = { FunctionName = aws_lambda_function.ingest.function_name }
  statistic           = "Minimum"
  period              = 900
  evaluation_periods  = 1
  comparison_operator = "GreaterThanThreshold"
  threshold           = 10 * pow(2, 30)
  treat_missing_data  = "ignore"
  alarm_actions       = var.alarm_topic_arn[*]
}

resource "aws_cloudwatch_metric_alarm" "errors" {
  alarm_name          = "${var.name}-errors"
  alarm_description   = "Invocations are failing. The function's log says why."
  namespace           = "AWS/Lambda"
  metric_name         = "Errors"
  dimensions          = { FunctionName = aws_lambda_function.ingest.function_name }
  statistic           = "Sum"
  period              = 300
  evaluation_periods  = 1
  comparison_operator = "GreaterThanThreshold"
  threshold           = 0
  treat_missing_data  = "notBreaching"
  alarm_actions       = var.alarm_topic_arn[*]
}

resource "aws_cloudwatch_metric_alarm" "silence" {
  count = var.silence_minutes == 0 ? 0 : 1

  alarm_name          = "${var.name}-silence"
  alarm_description   = "No row is landing. Check the producers, and then the trigger."
  namespace           = "Alluvium"
  metric_name         = "Rows"
  dimensions          = { FunctionName = aws_lambda_function.ingest.function_name }
  statistic           = "Sum"
  period              = 60
  evaluation_periods  = var.silence_minutes
  comparison_operator = "LessThanThreshold"
  threshold           = 1
  # With no messages there are no invocations, and so no metrics.
  treat_missing_data = "breaching"
  alarm_actions      = var.alarm_topic_arn[*]
}

resource "aws_cloudwatch_metric_alarm" "all_dead_lettered" {
  alarm_name          = "${var.name}-all-dead-lettered"
  alarm_description   = "Every record is going to the table's dead letters. `alluvium status` says why."
  evaluation_periods  = 1
  comparison_operator = "GreaterThanThreshold"
  threshold           = 0
  treat_missing_data  = "notBreaching"
  alarm_actions       = var.alarm_topic_arn[*]

  metric_query {
    id          = "all_bad"
    expression  = "IF(letters > 0 AND landed == 0, 1, 0)"
    return_data = true
  }

  dynamic "metric_query" {
    for_each = { letters = "DeadLetters", landed = "Rows" }

    content {
      id = metric_query.key

      metric {
        namespace   = "Alluvium"
        metric_name = metric_query.value
        dimensions  = { FunctionName = aws_lambda_function.ingest.function_name }
        stat        = "Sum"
        period      = 900
      }
    }
  }
}
