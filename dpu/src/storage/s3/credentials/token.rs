//! Adds a token from a file to the library's requests for credentials.
//!
//! The library would send the file's bytes as they are, with any line end. It would also put a web
//! identity's token in the URL, where proxies log it and RustFS does not look for it.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService};
use reqwest::{Client, Url};
use zeroize::Zeroizing;

use super::super::causes::Cause;
use super::is_plain;

const MAX_FILE_LEN: u64 = 64 << 10;

#[derive(Debug)]
pub(super) enum Place {
    Form,
    Header,
}

#[derive(Debug)]
pub(super) struct WithToken {
    client: Client,
    path: PathBuf,
    place: Place,
}

impl WithToken {
    pub fn new(client: Client, path: &Path, place: Place) -> anyhow::Result<Self> {
        let own = Self { client, path: path.into(), place };
        own.token()?;
        Ok(own)
    }

    fn token(&self) -> anyhow::Result<Zeroizing<String>> {
        let read = || {
            let text = kvdock_text::read(&self.path, MAX_FILE_LEN)?;
            let token = text.trim();
            ensure!(
                !token.is_empty() && token.split(' ').all(is_plain),
                "it must be one line of ASCII"
            );
            Ok(Zeroizing::new(token.into()))
        };
        read().with_context(|| format!("token file {:?}", self.path))
    }

    fn add_token(&self, request: &mut HttpRequest) -> anyhow::Result<()> {
        let token = self.token()?;
        let (name, value) = match self.place {
            Place::Header => (AUTHORIZATION, HeaderValue::from_str(&token)?),
            Place::Form => {
                let mut url = Url::parse(&request.uri().to_string())?;
                let given = url.query_pairs().into_owned().filter(|(_, value)| !value.is_empty());
                let given: Vec<_> = given.collect();
                url.query_pairs_mut()
                    .clear()
                    .extend_pairs(given)
                    .append_pair("WebIdentityToken", &token);
                *request.body_mut() = url.query().unwrap_or("").to_owned().into();
                url.set_query(None);
                *request.uri_mut() = url.as_str().parse()?;
                (CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"))
            }
        };
        request.headers_mut().insert(name, value);
        Ok(())
    }
}

#[async_trait::async_trait]
impl HttpService for WithToken {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.add_token(&mut request)
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, Cause(format!("{error:#}"))))?;
        self.client.call(request).await
    }
}
