output "queue_url" {
  value = one(aws_sqs_queue.messages[*].url)
}

output "queue_arn" {
  value = one(aws_sqs_queue.messages[*].arn)
}

output "dead_letter_queue_url" {
  value = one(aws_sqs_queue.dead_letters[*].url)
}

output "function_name" {
  value = aws_lambda_function.ingest.function_name
}

output "role_name" {
  value = aws_iam_role.function.name
}
