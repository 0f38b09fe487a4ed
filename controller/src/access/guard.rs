//! The tower layer that every call passes: token, role, rate and open calls.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::body::Frame;
use tokio::sync::OwnedSemaphorePermit;
use tonic::Status;
use tonic::body::Body;
use tower::{Layer, Service};

use super::{Access, Role, Tokens};

pub(crate) struct GuardLayer(pub Arc<Tokens>);

impl<S> Layer<S> for GuardLayer {
    type Service = Guard<S>;

    fn layer(&self, inner: S) -> Guard<S> {
        Guard { inner, tokens: self.0.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct Guard<S> {
    inner: S,
    tokens: Arc<Tokens>,
}

/// A call's right to go on.
struct Pass {
    /// Completes when the token is revoked or expires.
    lapse: BoxFuture<'static, Status>,
    /// Counts it among the token's open calls.
    _permit: Option<OwnedSemaphorePermit>,
}

impl<S> Guard<S> {
    fn check<B>(&self, request: &mut http::Request<B>) -> Result<Option<Pass>, Status> {
        let access =
            Access::of(request.uri().path()).ok_or_else(|| Status::unimplemented("there is no such RPC"))?;
        if access == Access::Public {
            return Ok(None);
        }
        let caller = self.tokens.authenticate(request.headers().get(http::header::AUTHORIZATION))?;
        match access {
            Access::AtLeast(role) => caller.require(role)?,
            Access::Node => caller.require(Role::Node)?,
            Access::Public | Access::AnyToken => {}
        }
        let pass = Pass { _permit: self.tokens.admit(&caller)?, lapse: Box::pin(self.tokens.lapse(&caller)) };
        request.extensions_mut().insert(caller);
        Ok(Some(pass))
    }
}

impl<S, B> Service<http::Request<B>> for Guard<S>
where
    S: Service<http::Request<B>, Response = http::Response<Body>, Error = Infallible>,
    S::Future: Send + 'static,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<B>) -> Self::Future {
        let mut pass = match self.check(&mut request) {
            Ok(Some(pass)) => pass,
            Ok(None) => return Box::pin(self.inner.call(request)),
            Err(refusal) => return Box::pin(std::future::ready(Ok(refusal.into_http()))),
        };
        let response = self.inner.call(request);
        Box::pin(async move {
            tokio::select! {
                biased;
                Ok(response) = response => {
                    Ok(response.map(|body| Body::new(Guarded { body, pass: Some(pass) })))
                }
                lapsed = &mut pass.lapse => Ok(lapsed.into_http()),
            }
        })
    }
}

/// A reply that ends when its token does.
struct Guarded {
    body: Body,
    /// `None` once it has.
    pass: Option<Pass>,
}

impl hyper::body::Body for Guarded {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(pass) = &mut self.pass else { return Poll::Ready(None) };
        let Poll::Ready(lapsed) = pass.lapse.as_mut().poll(context) else {
            return Pin::new(&mut self.body).poll_frame(context);
        };
        self.pass = None;
        self.body = Body::empty();
        let mut trailers = http::HeaderMap::new();
        Poll::Ready(Some(lapsed.add_header(&mut trailers).map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
