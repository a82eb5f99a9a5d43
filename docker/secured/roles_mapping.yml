# For tests only. A caller with no password may do anything, such as make restricted users.
_meta: { type: rolesmapping, config_version: 2 }
all_access:
  backend_roles: [admin, opendistro_security_anonymous_backendrole]
