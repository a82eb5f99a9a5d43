# For tests only. Callers with a password are checked; those with none are let in.
_meta: { type: config, config_version: 2 }
config:
  dynamic:
    http:
      anonymous_auth_enabled: true
    authc:
      basic:
        order: 0
        http_enabled: true
        http_authenticator: { type: basic, challenge: false }
        authentication_backend: { type: intern }
