variable "name" {
  description = "The name of the queue, the function and its role."
  type        = string

  validation {
    condition     = can(regex("^[A-Za-z0-9_-]{1,64}$", var.name))
    error_message = "Use 1 to 64 letters, digits, hyphens and underscores."
  }
}

variable "package" {
  description = "The path of the zip that scripts/package-lambda made."
  type        = string
}

variable "bucket" {
  description = "The table's bucket, which must exist in this region."
  type        = string
}

variable "prefix" {
  description = "The table's prefix in the bucket, such as raw/orders."
  type        = string

  validation {
    condition     = can(regex("^[^/*?]([^*?]*[^/*?])?$", var.prefix))
    error_message = "Use no wildcard, and no slash at either end."
  }
}

variable "freshness_seconds" {
  description = "How soon a message should be in the table. It sets the batch window and the time-out."
  type        = number
  default     = 60

  validation {
    condition     = var.freshness_seconds >= 30 && var.freshness_seconds <= 900 && var.freshness_seconds % 1 == 0
    error_message = "Use a whole number from 30 to 900."
  }
}

variable "architecture" {
  description = "The one that scripts/package-lambda built for."
  type        = string
  default     = "x86_64"

  validation {
    condition     = contains(["x86_64", "arm64"], var.architecture)
    error_message = "Use x86_64 or arm64."
  }
}

variable "memory_size" {
  description = "The function's memory in MB."
  type        = number
  default     = 1024
}

variable "maximum_concurrency" {
  description = "The most invocations at once for the queue, from 2. Fewer make larger files."
  type        = number
  default     = 2
}

variable "environment" {
  description = "More variables for the function, such as ALLUVIUM_ENVELOPE."
  type        = map(string)
  default     = {}
}

variable "kms_key_arn" {
  description = "The bucket's default KMS key, if it has one."
  type        = string
  default     = null
}

# An object, so that a plan knows that there is a stream even before its ARN exists.
variable "stream" {
  description = "A Kinesis stream in this region to land as well, where a new trigger starts in it, and its KMS key if that is one of your own."
  default     = null

  type = object({
    arn               = string
    starting_position = optional(string, "TRIM_HORIZON")
    kms_key_arn       = optional(string, "")
  })

  validation {
    condition     = var.stream == null ? true : contains(["TRIM_HORIZON", "LATEST"], var.stream.starting_position)
    error_message = "Use TRIM_HORIZON or LATEST as the starting_position."
  }
}

variable "objects" {
  description = "As --objects: a bucket in this account and region whose notifications you send to the queue, what the keys that may be read start with, and their KMS key."
  default     = null

  type = object({
    bucket      = string
    prefix      = optional(string, "")
    kms_key_arn = optional(string, "")
  })

  validation {
    condition     = var.objects == null ? true : can(regex("^([^/*?][^*?]*)?$", var.objects.prefix))
    error_message = "Use a prefix with no wildcard, and no slash at its start."
  }
}

variable "glue_database" {
  description = "A Glue database to register each table in, for Athena. It is made if need be."
  type        = string
  default     = null
}

variable "database" {
  description = "A database to mirror on a schedule, in place of the queue: its URL, each table's path under the prefix, the user's ARN for RDS's IAM tokens, and the VPC that it is in."
  default     = null

  type = object({
    url                = string
    tables             = optional(string, "{schema}/{table}")
    user_arn           = optional(string, "")
    subnet_ids         = optional(list(string), [])
    security_group_ids = optional(list(string), [])
  })
}

variable "alarm_topic_arn" {
  description = "An SNS topic for the alarms to notify."
  type        = string
  default     = null
}

variable "silence_minutes" {
  description = "An alarm goes off when no row has landed for this long. 0 is no such alarm."
  type        = number
  default     = 60

  validation {
    condition     = var.silence_minutes >= 0 && var.silence_minutes <= 1440 && var.silence_minutes % 1 == 0
    error_message = "Use a whole number from 0 to 1440."
  }
}
