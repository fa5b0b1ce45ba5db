//! A store's errors: which are worth another try, and what to tell the user.

use std::io::ErrorKind::{FileTooLarge, NotFound, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};

use object_store::client::{HttpError, HttpErrorKind};

fn causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
}

fn disk_error(error: &object_store::Error) -> Option<std::io::ErrorKind> {
    causes(error).find_map(|cause| cause.downcast_ref::<std::io::Error>()).map(std::io::Error::kind)
}

/// An error that [`is_transient`].
pub fn transient(what: String) -> object_store::Error {
    let source = HttpError::new_boxed(HttpErrorKind::Unknown, what.into());
    object_store::Error::Generic { store: "S3", source: Box::new(source) }
}

/// Whether trying again may help.
pub fn is_transient(error: &object_store::Error) -> bool {
    let message = error.to_string();
    causes(error).any(|cause| cause.is::<HttpError>())
        || matches!(code(&message), Some("RequestTimeout" | "OperationAborted"))
        // An erasure has deleted the write's staging file.
        || (message.contains("Unable to rename file") && disk_error(error) == Some(NotFound))
}

fn code(message: &str) -> Option<&str> {
    Some(message.split_once("<Code>")?.1.split_once("</Code>")?.0)
}

/// The cause of a failed request, with its cure where one is known.
pub fn explain(error: &object_store::Error) -> String {
    let message = error.to_string();
    let root = causes(error).last().map_or_else(String::new, ToString::to_string);
    let denied =
        matches!(error, object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. });
    match disk_error(error) {
        Some(StorageFull | QuotaExceeded | FileTooLarge) => {
            return format!("{root}; make room on the disk, and run again");
        }
        Some(PermissionDenied | ReadOnlyFilesystem) => {
            return format!("{root}; check the folder's permissions, and that its disk is writable");
        }
        _ => {}
    }
    let words = match code(&message) {
        Some("NoSuchBucket") => "the bucket does not exist; create it, or check its name",
        Some("InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "InvalidTokenId") => {
            "S3 refused the credentials; check the key or profile in use"
        }
        Some("ExpiredToken" | "TokenRefreshRequired") => "the AWS credentials have expired; renew them and run again",
        Some("PermanentRedirect" | "AuthorizationHeaderMalformed") => {
            "the bucket is in another region; set AWS_REGION to it"
        }
        None if message.contains("redirect") => "the bucket is in another region; set AWS_REGION to it",
        Some("RequestTimeTooSkewed") => "this machine's clock is too far off for S3; set it",
        _ if denied => {
            "access was denied; the credentials need s3:GetObject, s3:PutObject and s3:ListBucket there, and use of any KMS key"
        }
        _ => return root.split_whitespace().collect::<Vec<_>>().join(" "),
    };
    code(&message).map_or_else(|| words.to_owned(), |code| format!("{words} ({code})"))
}
