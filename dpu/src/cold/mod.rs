//! The cold tier's bucket.

mod credentials;
mod s3;

pub use self::s3::S3;
