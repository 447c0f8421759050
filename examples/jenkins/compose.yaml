# A throwaway Jenkins on http://127.0.0.1:8080, set up for yurt. `./test-for-real` runs the tests on it.
#
#   export JENKINS_API_TOKEN=11$(openssl rand -hex 16)
#   docker compose up --build --wait
#
# Its one user is yurt, an administrator, whose password is that token.
name: yurt-jenkins

services:
  jenkins:
    build:
      dockerfile_inline: |
        FROM jenkins/jenkins:lts-jdk21
        RUN jenkins-plugin-cli --plugins configuration-as-code workflow-aggregator matrix-project nodelabelparameter
    ports: ["127.0.0.1:8080:8080"]
    environment:
      CASC_JENKINS_CONFIG: /jenkins.yaml
      TOKEN: ${JENKINS_API_TOKEN:?set it to 11 and 32 hexadecimal digits}
      JAVA_OPTS: >-
        -Djenkins.install.runSetupWizard=false
        -Dorg.jenkinsci.plugins.workflow.support.pickles.ExecutorPickle.timeoutForNodeMillis=30000
    configs:
      - {source: settings, target: /jenkins.yaml}
      - {source: token, target: /usr/share/jenkins/ref/init.groovy.d/token.groovy}
    healthcheck:
      test: curl -fsu "yurt:$$TOKEN" http://127.0.0.1:8080/api/json
      interval: 3s
      retries: 100

configs:
  settings:
    content: |
      jenkins:
        numExecutors: 0
        quietPeriod: 0
        securityRealm:
          local:
            allowsSignup: false
            users: [{id: yurt, password: "$${TOKEN}"}]
        authorizationStrategy:
          loggedInUsersCanDoAnything: {allowAnonymousRead: false}
      unclassified:
        location: {url: "http://127.0.0.1:8080/"}
  token:
    content: |
      def user = hudson.model.User.getById('yurt', true)
      def tokens = user.getProperty(jenkins.security.ApiTokenProperty)
      if (!tokens.tokenList) {
          tokens.addFixedNewToken('yurt', System.getenv('TOKEN'))
      }
      user.save()
