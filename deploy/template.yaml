AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Alluvium lands a new SQS queue, and optionally a Kinesis stream, in Delta Lake, or mirrors a database there.

Parameters:
  Bucket:
    Type: String
    Description: The table's bucket, which must exist in this region.
    AllowedPattern: "[a-z0-9][a-z0-9.-]+"
  Prefix:
    Type: String
    Description: The table's prefix in the bucket, such as raw/orders.
    AllowedPattern: "[^/*?]([^*?]*[^/*?])?"
    ConstraintDescription: must have no wildcard, and no slash at either end
  FreshnessSeconds:
    Type: String
    Description: How soon a message should be in the table. It sets the batch window and the time-out.
    AllowedValues: ["30", "60", "120", "300"]
    Default: "60"
  Architecture:
    Type: String
    Description: The one that scripts/package-lambda built for.
    AllowedValues: [x86_64, arm64]
    Default: x86_64
  MemorySize:
    Type: Number
    Description: The function's memory in MB.
    MinValue: 128
    MaxValue: 10240
    Default: 1024
  MaximumConcurrency:
    Type: Number
    Description: The most invocations at once for the queue. Fewer make larger files.
    MinValue: 2
    MaxValue: 1000
    Default: 2
  Envelope:
    Type: String
    Description: As --envelope, such as sns or sns,records.
    AllowedPattern: "((sns|eventbridge|records|cloudwatch-logs|keyed|connect)(,(sns|eventbridge|records|cloudwatch-logs|keyed|connect))*)?"
    Default: ""
  Schema:
    Type: String
    Description: As --schema.
    Default: ""
  PartitionBy:
    Type: String
    Description: As --partition-by.
    Default: ""
  GlueDatabase:
    Type: String
    Description: A Glue database to register each table in, for Athena. It is made if need be.
    AllowedPattern: "[a-z0-9_-]*"
    Default: ""
  KmsKeyArn:
    Type: String
    Description: The bucket's default KMS key, if it has one.
    Default: ""
  StreamArn:
    Type: String
    Description: A Kinesis stream in this region, to land in the table as well.
    AllowedPattern: "(arn:[a-z-]+:kinesis:[a-z0-9-]+:[0-9]{12}:stream/[A-Za-z0-9_.-]+)?"
    ConstraintDescription: must be a stream's ARN, or empty
    Default: ""
  StreamStartingPosition:
    Type: String
    Description: Where a new trigger starts in the stream.
    AllowedValues: [TRIM_HORIZON, LATEST]
    Default: TRIM_HORIZON
  StreamKmsKeyArn:
    Type: String
    Description: The stream's KMS key, if it is one of your own.
    Default: ""
  SourceBucket:
    Type: String
    Description: As --objects. A bucket in this account and region, whose notifications you send to the queue.
    AllowedPattern: "([a-z0-9][a-z0-9.-]+)?"
    Default: ""
  SourcePrefix:
    Type: String
    Description: What the keys that may be read there start with, such as exports/.
    AllowedPattern: "([^/*?][^*?]*)?"
    ConstraintDescription: must have no wildcard, and no slash at its start
    Default: ""
  SourceKmsKeyArn:
    Type: String
    Description: The KMS key of that bucket's objects, if they have one.
    Default: ""
  DatabaseUrl:
    Type: String
    Description: A database to mirror on a schedule, in place of the queue. The prefix then holds its tables.
    NoEcho: true
    Default: ""
  DatabaseTables:
    Type: String
    Description: Each table's path under the prefix.
    Default: "{schema}/{table}"
  DatabaseUserArn:
    Type: String
    Description: For RDS's IAM tokens, arn:aws:rds-db:REGION:ACCOUNT:dbuser:RESOURCE/USER.
    Default: ""
  SubnetIds:
    Type: CommaDelimitedList
    Description: Subnets from which both the database and S3 can be reached, if it is in a VPC.
    Default: ""
  SecurityGroupIds:
    Type: CommaDelimitedList
    Description: The function's groups in that VPC.
    Default: ""
  AlarmTopicArn:
    Type: String
    Description: An SNS topic for the alarms to notify.
    Default: ""
  SilenceMinutes:
    Type: Number
    Description: An alarm goes off when no row has landed for this long. 0 is no such alarm.
    MinValue: 0
    MaxValue: 1440
    Default: 60

Rules:
  ObjectsComeThroughTheQueue:
    RuleCondition: !Not [!Equals [!Ref SourceBucket, ""]]
    Assertions:
      - Assert: !And [!Equals [!Ref DatabaseUrl, ""], !Equals [!Ref StreamArn, ""]]
        AssertDescription: SourceBucket cannot be used with DatabaseUrl or StreamArn.

Mappings:
  # CloudFormation has no arithmetic. These are the values that terraform/main.tf works out.
  Freshness:
    "30": {Timeout: 20, Window: 10, Visibility: 130, AlarmAge: 300, AlarmAgeMs: 300000, Rate: rate(1 minute)}
    "60": {Timeout: 20, Window: 40, Visibility: 160, AlarmAge: 300, AlarmAgeMs: 300000, Rate: rate(1 minute)}
    "120": {Timeout: 40, Window: 80, Visibility: 320, AlarmAge: 600, AlarmAgeMs: 600000, Rate: rate(2 minutes)}
    "300": {Timeout: 100, Window: 200, Visibility: 800, AlarmAge: 1500, AlarmAgeMs: 1500000, Rate: rate(5 minutes)}

Conditions:
  HasQueue: !Equals [!Ref DatabaseUrl, ""]
  HasDatabase: !Not [!Condition HasQueue]
  HasDatabaseUser: !Not [!Equals [!Ref DatabaseUserArn, ""]]
  HasVpc: !Not [!Equals [!Join ["", !Ref SubnetIds], ""]]
  HasCatalog: !Not [!Equals [!Ref GlueDatabase, ""]]
  HasKmsKey: !Not [!Equals [!Ref KmsKeyArn, ""]]
  HasStream: !Not [!Equals [!Ref StreamArn, ""]]
  HasStreamKmsKey: !And [!Condition HasStream, !Not [!Equals [!Ref StreamKmsKeyArn, ""]]]
  HasObjects: !And [!Condition HasQueue, !Not [!Equals [!Ref SourceBucket, ""]]]
  HasSourceKmsKey: !And [!Condition HasObjects, !Not [!Equals [!Ref SourceKmsKeyArn, ""]]]
  HasAlarmTopic: !Not [!Equals [!Ref AlarmTopicArn, ""]]
  HasSilenceAlarm: !Not [!Equals [!Ref SilenceMinutes, "0"]]

Resources:
  Queue:
    Type: AWS::SQS::Queue
    Condition: HasQueue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 604800
      VisibilityTimeout: !FindInMap [Freshness, !Ref FreshnessSeconds, Visibility]
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetterQueue.Arn
        # A bad message goes to the table's dead letters. Only an outage uses these up.
        maxReceiveCount: 100

  QueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Condition: HasObjects
    Properties:
      Queues: [!Ref Queue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: s3.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt Queue.Arn
            Condition:
              ArnEquals:
                aws:SourceArn: !Sub arn:${AWS::Partition}:s3:::${SourceBucket}
              StringEquals:
                aws:SourceAccount: !Ref AWS::AccountId

  DeadLetterQueue:
    Type: AWS::SQS::Queue
    Condition: HasQueue
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      SqsManagedSseEnabled: true
      # Longer than the queue's, since a message keeps its age when it is moved.
      MessageRetentionPeriod: 1209600

  Logs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}
      RetentionInDays: 30

  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: lambda.amazonaws.com}
            Action: sts:AssumeRole
      ManagedPolicyArns: !If
        - HasVpc
        - [!Sub "arn:${AWS::Partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole"]
        - !Ref AWS::NoValue
      Policies:
        - PolicyName: alluvium
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - !If
                - HasQueue
                - Effect: Allow
                  Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:ChangeMessageVisibility, sqs:GetQueueAttributes]
                  Resource: !GetAtt Queue.Arn
                - !Ref AWS::NoValue
              - !If
                - HasDatabaseUser
                - Effect: Allow
                  Action: rds-db:connect
                  Resource: !Ref DatabaseUserArn
                - !Ref AWS::NoValue
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/${Prefix}/*
              - !If
                - HasCatalog
                - Effect: Allow
                  Action: [glue:GetTable, glue:CreateTable, glue:UpdateTable, glue:CreateDatabase]
                  Resource:
                    - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
                    - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${GlueDatabase}
                    - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${GlueDatabase}/*
                - !Ref AWS::NoValue
              # Without this, S3 answers 403 for a log entry that does not exist yet.
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt Logs.Arn
              - !If
                - HasKmsKey
                - Effect: Allow
                  Action: [kms:GenerateDataKey, kms:Decrypt]
                  Resource: !Ref KmsKeyArn
                - !Ref AWS::NoValue
              - !If
                - HasObjects
                - Effect: Allow
                  Action: [s3:GetObject, s3:GetObjectVersion]
                  Resource: !Sub arn:${AWS::Partition}:s3:::${SourceBucket}/${SourcePrefix}*
                - !Ref AWS::NoValue
              # Without this, S3 answers 403 for an object that is gone.
              - !If
                - HasObjects
                - Effect: Allow
                  Action: [s3:ListBucket, s3:ListBucketVersions]
                  Resource: !Sub arn:${AWS::Partition}:s3:::${SourceBucket}
                - !Ref AWS::NoValue
              - !If
                - HasSourceKmsKey
                - Effect: Allow
                  Action: kms:Decrypt
                  Resource: !Ref SourceKmsKeyArn
                - !Ref AWS::NoValue
              # The trigger polls as this role.
              - !If
                - HasStream
                - Effect: Allow
                  Action:
                    - kinesis:DescribeStream
                    - kinesis:DescribeStreamSummary
                    - kinesis:ListShards
                    - kinesis:GetShardIterator
                    - kinesis:GetRecords
                  Resource: !Ref StreamArn
                - !Ref AWS::NoValue
              - !If
                - HasStreamKmsKey
                - Effect: Allow
                  Action: kms:Decrypt
                  Resource: !Ref StreamKmsKeyArn
                - !Ref AWS::NoValue

  Function:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: ../target/lambda/bootstrap.zip
      Runtime: provided.al2023
      Handler: bootstrap
      Architectures: [!Ref Architecture]
      MemorySize: !Ref MemorySize
      # An invocation ends once it has drained its database, so only a copy takes this long.
      Timeout: !If [HasDatabase, 900, !FindInMap [Freshness, !Ref FreshnessSeconds, Timeout]]
      ReservedConcurrentExecutions: !If [HasDatabase, 1, !Ref AWS::NoValue]
      VpcConfig: !If [HasVpc, {SubnetIds: !Ref SubnetIds, SecurityGroupIds: !Ref SecurityGroupIds}, !Ref AWS::NoValue]
      Role: !GetAtt Role.Arn
      LoggingConfig:
        LogGroup: !Ref Logs
      Environment:
        # An empty variable counts as unset.
        Variables:
          DELTA_TABLE_URI: !If [HasQueue, !Sub "s3://${Bucket}/${Prefix}", !Sub "s3://${Bucket}/${Prefix}/${DatabaseTables}"]
          BUFFER_MORE_QUEUE_URL: !If [HasQueue, !Ref Queue, ""]
          ALLUVIUM_SOURCE: !Ref DatabaseUrl
          ALLUVIUM_OBJECTS: !If [HasObjects, "true", ""]
          ALLUVIUM_CATALOG: !If [HasCatalog, !Sub "glue://${GlueDatabase}", ""]
          ALLUVIUM_ENVELOPE: !Ref Envelope
          ALLUVIUM_SCHEMA: !Ref Schema
          ALLUVIUM_PARTITION_BY: !Ref PartitionBy
      Events:
        Upkeep:
          Type: Schedule
          Properties:
            Description: Has Alluvium drain its database, and do the upkeep that is due.
            # A chore waits for the first event after it is due. Every second one is just past the hour.
            Schedule: !If [HasQueue, rate(31 minutes), !FindInMap [Freshness, !Ref FreshnessSeconds, Rate]]

  FunctionMessages:
    Type: AWS::Lambda::EventSourceMapping
    Condition: HasQueue
    Properties:
      EventSourceArn: !GetAtt Queue.Arn
      FunctionName: !Ref Function
      BatchSize: 10000
      MaximumBatchingWindowInSeconds: !FindInMap [Freshness, !Ref FreshnessSeconds, Window]
      ScalingConfig:
        MaximumConcurrency: !Ref MaximumConcurrency

  # The next event does all that a failed or a waiting one would.
  NoRetries:
    Type: AWS::Lambda::EventInvokeConfig
    Condition: HasDatabase
    Properties:
      FunctionName: !Ref Function
      Qualifier: $LATEST
      MaximumRetryAttempts: 0
      MaximumEventAgeInSeconds: 60

  RetainedWalAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasDatabase
    Properties:
      AlarmDescription: PostgreSQL holds over 10 GiB of WAL for the mirror. Look for errors, or a long transaction.
      Namespace: Alluvium
      MetricName: RetainedWalBytes
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Minimum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 10737418240
      TreatMissingData: ignore
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  StreamTrigger:
    Type: AWS::Lambda::EventSourceMapping
    Condition: HasStream
    Properties:
      EventSourceArn: !Ref StreamArn
      FunctionName: !Ref Function
      StartingPosition: !Ref StreamStartingPosition
      BatchSize: 10000
      MaximumBatchingWindowInSeconds: !FindInMap [Freshness, !Ref FreshnessSeconds, Window]
      # A batch that is too large for the time-out is tried again in halves.
      BisectBatchOnFunctionError: true
      # With a limit on either, Lambda would drop a batch during an outage.
      MaximumRetryAttempts: -1
      MaximumRecordAgeInSeconds: -1

  IteratorAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasStream
    Properties:
      AlarmDescription: The table is falling behind its stream. Records that outlive the stream's retention are lost.
      Namespace: AWS/Lambda
      MetricName: IteratorAge
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: !FindInMap [Freshness, !Ref FreshnessSeconds, AlarmAgeMs]
      TreatMissingData: notBreaching
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  AgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasQueue
    Properties:
      AlarmDescription: The table is falling behind its queue.
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{Name: QueueName, Value: !GetAtt Queue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: !FindInMap [Freshness, !Ref FreshnessSeconds, AlarmAge]
      TreatMissingData: notBreaching
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  DeadLetterQueueAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasQueue
    Properties:
      AlarmDescription: Messages have used up their deliveries, and wait in the DLQ.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt DeadLetterQueue.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      # An idle queue sends no metrics, though its messages are still there.
      TreatMissingData: ignore
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  ErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Invocations are failing. The function's log says why.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  SilenceAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasSilenceAlarm
    Properties:
      AlarmDescription: No row is landing. Check the producers, and then the trigger.
      Namespace: Alluvium
      MetricName: Rows
      Dimensions: [{Name: FunctionName, Value: !Ref Function}]
      Statistic: Sum
      Period: 60
      EvaluationPeriods: !Ref SilenceMinutes
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      # With no messages there are no invocations, and so no metrics.
      TreatMissingData: breaching
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

  AllDeadLetteredAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Every record is going to the table's dead letters. `alluvium status` says why.
      Metrics:
        - Id: all_bad
          Expression: IF(letters > 0 AND landed == 0, 1, 0)
        - Id: letters
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: Alluvium
              MetricName: DeadLetters
              Dimensions: [{Name: FunctionName, Value: !Ref Function}]
            Stat: Sum
            Period: 900
        - Id: landed
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: Alluvium
              MetricName: Rows
              Dimensions: [{Name: FunctionName, Value: !Ref Function}]
            Stat: Sum
            Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]

Outputs:
  QueueUrl:
    Condition: HasQueue
    Value: !Ref Queue
  QueueArn:
    Condition: HasQueue
    Value: !GetAtt Queue.Arn
  DeadLetterQueueUrl:
    Condition: HasQueue
    Value: !Ref DeadLetterQueue
  FunctionName:
    Value: !Ref Function
  RoleName:
    Value: !Ref Role
