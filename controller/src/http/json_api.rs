//! The dashboard's calls: protobuf JSON in and out, made as gRPC calls with the user's own token. They
//! pass the same guard as any other, so roles, projects, rate limits and revocation hold here too.

use std::convert::Infallible;
use std::sync::LazyLock;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{StatusCode, header};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions};
use serde_json::{Value, json};
use tokio_stream::StreamExt;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use super::READ_TIMEOUT;
use crate::api::Service;

/// What can be called here. Submitting work and making tokens stay on the port that has TLS.
const METHODS: [&str; 30] = [
    "GetServerInfo",
    "WatchChanges",
    "GetOverview",
    "ListConcerns",
    "GetStep",
    "GetGraph",
    "SummarizeSpend",
    "ListRuns",
    "GetRun",
    "ListSteps",
    "StreamEvents",
    "ReadActivity",
    "ReadDiff",
    "ListNodes",
    "ListAccounts",
    "ListBudgets",
    "ListSpend",
    "CancelRun",
    "PauseRun",
    "ResumeRun",
    "ApproveStep",
    "RetryStep",
    "SkipStep",
    "StopStep",
    "TellStep",
    "AnswerStep",
    "SetBudget",
    "DrainNode",
    "ResumeNode",
    "ResumeAccount",
];
/// A request holds a few ids and a message of up to 8 KiB, which JSON's escapes may double.
const REQUEST_BYTES: usize = 18 * 1024;

static API: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(remuda_proto::DESCRIPTORS).expect("the descriptors are built in")
});

fn method(name: &str) -> Option<MethodDescriptor> {
    let offered = METHODS.contains(&name).then(|| API.services())?;
    offered.filter_map(|service| service.methods().find(|method| method.name() == name)).next()
}

/// A stream is answered with one JSON object a line; if it fails, the last is the error.
pub(super) async fn call(service: Service, request: Request) -> Result<Response, Status> {
    let (head, body) = request.into_parts();
    let method = head.uri.path().rsplit('/').next().and_then(method);
    let method =
        method.ok_or_else(|| Status::not_found("the dashboard has no such call; use the gRPC API"))?;
    let credentials =
        head.headers.get(header::AUTHORIZATION).map(|token| (header::AUTHORIZATION, token.clone()));
    let mut request = tonic::Request::new(read(body, method.input()).await?);
    *request.metadata_mut() = MetadataMap::from_headers(credentials.into_iter().collect());

    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let path = PathAndQuery::try_from(path).map_err(internal)?;
    let codec = Replies(method.output());
    let mut client = tonic::client::Grpc::new(service);
    client.ready().await.map_err(internal)?;
    if !method.is_server_streaming() {
        return Ok(
            axum::Json(WithZeros(client.unary(request, path, codec).await?.into_inner())).into_response()
        );
    }
    let lines = client.server_streaming(request, path, codec).await?.into_inner().map(|reply| {
        let line = reply.and_then(|reply| serde_json::to_string(&WithZeros(reply)).map_err(internal));
        Ok::<_, Infallible>(Bytes::from(line.unwrap_or_else(|status| error(&status).to_string()) + "\n"))
    });
    // The second header keeps nginx from holding the lines back.
    let headers = [("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(lines)).into_response())
}

async fn read(body: Body, kind: MessageDescriptor) -> Result<DynamicMessage, Status> {
    let body = tokio::time::timeout(READ_TIMEOUT, axum::body::to_bytes(body, REQUEST_BYTES)).await;
    let body = body.ok().and_then(Result::ok).ok_or_else(|| {
        Status::invalid_argument(format!("the request did not arrive, or is over {REQUEST_BYTES} bytes"))
    })?;
    let mut json = serde_json::Deserializer::from_slice(&body);
    DynamicMessage::deserialize(kind, &mut json)
        .and_then(|message| json.end().map(|()| message))
        .map_err(|cause| Status::invalid_argument(format!("the request is not valid: {cause}")))
}

pub(super) fn refusal(status: &Status) -> Response {
    let code = match status.code() {
        Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::Aborted | Code::FailedPrecondition => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (code, axum::Json(error(status))).into_response()
}

fn error(status: &Status) -> Value {
    json!({ "error": { "code": status.code() as i32, "message": status.message() } })
}

fn internal(cause: impl ToString) -> Status {
    Status::internal(cause.to_string())
}

/// A reply whose JSON has its empty and zero fields too, so that the page need not supply them.
struct WithZeros(DynamicMessage);

impl serde::Serialize for WithZeros {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize_with_options(serializer, &SerializeOptions::new().skip_default_fields(false))
    }
}

/// Sends any message, and reads replies of one kind.
#[derive(Clone)]
struct Replies(MessageDescriptor);

impl Codec for Replies {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Replies {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(buffer).map_err(internal)
    }
}

impl Decoder for Replies {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        DynamicMessage::decode(self.0.clone(), buffer).map(Some).map_err(internal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offered_method_exists_and_no_other_is_found() {
        assert_eq!(METHODS.iter().find(|name| method(name).is_none()), None);
        assert!(["SubmitRun", "CreateToken", "Link", ""].into_iter().all(|name| method(name).is_none()));
    }
}
